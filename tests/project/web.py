import asyncio
import json
import os
import threading
from importlib import import_module

from django.apps import apps
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import transaction
from django.http import HttpResponse
from django.urls import path

from chat_state import Notice, get_store
from chat_state.runtime.registry import channels
from tests.support.events import click, mention
from tests.support.processes import Tape, die

background = set()


def event(request):
    return mention(
        request.GET["text"],
        conversation=request.GET["conversation"],
        data=json.loads(request.GET.get("data", "null")),
    )


def sync_view(request):
    return HttpResponse(channels[request.GET.get("channel", "bot")].dispatch(event(request)))


def click_view(request):
    return HttpResponse(channels["agent"].dispatch(click(**request.GET.dict())))


def notice_view(request):
    """Sends a notice in a transaction, beside one in a savepoint that is rolled back."""
    text, ending = request.GET["text"], request.GET["ending"]

    def tell(text):
        channels["agent"].dispatch(Notice(id=text, conversation="c", name="told", data=text))

    with transaction.atomic():
        if ending == "kill":
            transaction.on_commit(die)
        tell(text)
        with transaction.atomic():
            tell("in a savepoint")
            transaction.set_rollback(True)
        transaction.set_rollback(ending == "rollback")
    return HttpResponse()


def slow_transaction_view(request):
    """Dispatches in a transaction that stays open until the tape says how it ends."""
    with transaction.atomic():
        outcome = channels["bot"].dispatch(event(request))
        tape = Tape(settings.TAPE)
        tape.add("dispatched", os.getpid())
        transaction.set_rollback(tape.wait_for("ending") == [["rollback"]])
    return HttpResponse(outcome)


async def async_view(request):
    return HttpResponse(await channels["async"].adispatch(event(request)))


def orm_view(request):
    return HttpResponse(
        apps.get_model("chat_state.Subscription").objects.filter(key="none").count()
    )


async def after_the_response(request):
    async def later(message):
        await asyncio.sleep(0.05)
        await channels["bot"].adispatch(message)

    background.add(asyncio.create_task(later(event(request))))
    return HttpResponse("later")


def sync_middleware(get_response):
    return lambda request: get_response(request)  # noqa: PLW0108


def threads(request):
    return HttpResponse(sum(t.name.startswith("chat_state") for t in threading.enumerate()))


urlpatterns = [
    path("sync", sync_view),
    path("click", click_view),
    path("notice", notice_view),
    path("slow", slow_transaction_view),
    path("async", async_view),
    path("orm", orm_view),
    path("later", after_the_response),
    path("threads", threads),
]
wsgi, asgi = get_wsgi_application(), get_asgi_application()


def preloaded():
    """Uses every thread and connection of ours before gunicorn forks."""

    async def use():
        async with get_store().alock("warm"):
            await get_store().aset("warm", 1)

    asyncio.run(use())
    return wsgi


def with_celery():
    import_module("tests.project.celery").app.set_default()
    return wsgi

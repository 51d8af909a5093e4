"""A site with real sign-ins, whose pages have the widget or one of the docs' clients."""

import asyncio
from uuid import uuid4

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.template import Context, RequestContext, Template
from django.urls import path
from django.views.static import serve

from chat_state import Channel, StoreConfig, TranscriptsConfig
from chat_state.contrib import web
from chat_state.exceptions import RetryLater
from chat_state.process.user_code import call_user
from chat_state.runtime.replies.content import Draft, Source, ToolUse
from chat_state.testing.helpers import wait_until
from tests.support.processes import Tape

store = StoreConfig(concurrency="serial", transcripts=TranscriptsConfig())
bot = Channel("bot", delivery="background", store=store)
tape = Tape(settings.TAPE)


async def story(actor, title):
    yield f"{title} begins"
    while [actor, title] not in tape.read("go on"):  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    yield " and ends"


class LookUp(Source):
    """As an agent's stream: two calls, of which one ends when the test says so."""

    def __init__(self, actor, title):
        self._key = [actor, title]
        self._shown = ToolUse("1", "look_up", {"name": title}, 0)
        self._text = ""

    def draft(self):
        return Draft(self._text, True, (self._shown, ToolUse("2", "private", {}, 0, "done", "x")))

    def write(self, listener):
        call_user(self._write, listener)

    async def _write(self, listener):
        await listener.achanged()
        while self._key not in tape.read("go on"):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        self._shown = self._shown._replace(state="done", output="<i>sent</i>")
        for self._text in ("It", "It is", "It is sent"):
            await listener.achanged()
            await asyncio.sleep(0.2)


@bot.on_message
async def answer(thread, message):
    tape.add("handled", message.actor, message.text, *(file.size for file in message.files))
    if message.text.startswith("Tell "):
        await thread.areply(story(message.actor, message.text.removeprefix("Tell ")))
    elif message.text == "Outage":
        raise RetryLater(600)
    elif message.text.startswith("Look up "):
        await thread.areply(LookUp(message.actor, message.text.removeprefix("Look up ")))
    elif message.text == "Refund":
        buttons = await thread.aapproval("refund", {}, choices=["approve", "deny"])
        await thread.areply("Shall I?", buttons=buttons)
    else:
        await thread.areply(f"Heard {message.text}")


@bot.on_action("refund")
async def refund(thread, action):
    tape.add("handled", action.actor, action.choice)
    await thread.areply("Settled")


def cut_streams(get_response):
    """While the cookie ``cut`` is set, a stream waits in mid-story for the test to break it."""

    def broken(content):
        for piece in content:
            yield piece
            if b"begins" in piece:
                tape.add("held", name := uuid4().hex)
                wait_until(lambda: [name] in tape.read("cut"), 60)
                raise ConnectionAbortedError

    def middleware(request):
        response = get_response(request)
        if "cut" in request.COOKIES and response["Content-Type"] == "text/event-stream":
            response.streaming_content = broken(response.streaming_content)
        return response

    return middleware


def sign_in(request, name):
    from django.contrib.auth import get_user_model, login

    login(request, get_user_model().objects.get_or_create(username=name)[0])
    return HttpResponse("Signed in")


def sign_out(request):
    from django.contrib.auth import logout

    logout(request)
    return HttpResponse("Signed out")


def widgets(request):
    """A widget for each ``chat`` in the query."""
    page = Template(
        "<!doctype html><title>Chat</title>{% load chat_state %}"
        '{% for name in chats %}{% chat "/chat/" name list=has_list %}{% endfor %}'
    )
    has_list = "list" in request.GET
    values = {"chats": request.GET.getlist("chat", [None]), "has_list": has_list}
    context = Context(values) if "no_request" in request.GET else RequestContext(request, values)
    policy = "default-src 'self'; require-trusted-types-for 'script'"
    return HttpResponse(page.render(context), headers={"Content-Security-Policy": policy})


def client(request, name):
    return HttpResponse(
        f'<!doctype html><meta charset="utf-8"><link rel="stylesheet" href="/static/{name}.css">'
        f'<main></main><script type="module" src="/static/{name}.js"></script>'
    )


urlpatterns = [
    path("", lambda request: HttpResponse("Home")),
    path("sign-in/<name>", sign_in),
    path("sign-out", sign_out),
    path("widget", widgets),
    path("client/<name>", client),
    path(
        "chat/",
        web.urls(
            bot, identify=lambda request: request.user.username or None, show_tools=["look_up"]
        ),
    ),
    path("static/<path:path>", serve, {"document_root": settings.STATIC_ROOT}),
]
wsgi, asgi = get_wsgi_application(), get_asgi_application()

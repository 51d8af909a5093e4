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
from pydantic_ai import Agent
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from chat_state import Card, Channel, Source, StoreConfig, ToolCall, TranscriptsConfig
from chat_state.contrib import web
from chat_state.contrib.pydantic_ai import stream
from chat_state.exceptions import ReplyRefused, RetryLater
from chat_state.testing.helpers import wait_until
from tests.support.processes import Tape

store = StoreConfig(concurrency="serial", transcripts=TranscriptsConfig())
bot = Channel("bot", delivery="background", store=store)
tape = Tape(settings.TAPE)


async def go_on(actor, title):
    while [actor, title] not in tape.read("go on"):  # noqa: ASYNC110
        await asyncio.sleep(0.05)


async def story(actor, title):
    yield f"{title} begins"
    await go_on(actor, title)
    yield " and ends"


async def look_up(actor, title):
    """Two calls, of which one ends when the test says so."""
    yield ToolCall("1", "look_up", {"name": title})
    yield ToolCall("2", "private", {}, result="x")
    await go_on(actor, title)
    yield ToolCall("1", "look_up", result="<i>sent</i>")
    for words in ("It", " is", " sent"):
        yield words
        await asyncio.sleep(0.2)


async def track(actor, title):
    yield Card("parcel", {"step": "packed"}, id="p", text="It is <b>packed</b>")
    yield "Tracking"
    await go_on(actor, title)
    yield Card("parcel", {"step": "sent"}, id="p", text="It is sent")
    yield ToolCall("1", "weigh", {}, error="No scales")
    yield " is done. See [it](/orders/42) or https://shop.test/a"
    yield Source("https://shop.test/help", "Our <help>")


async def respond(messages, info):
    """A model that asks the page for its title."""
    if (last := messages[-1].parts[-1]).part_kind == "tool-return":
        yield f"You are on {last.content}"
    else:
        yield {0: DeltaToolCall("read_title", "{}")}


@bot.on_action("agent")
async def ask_agent(thread, event):
    agent = Agent(FunctionModel(stream_function=respond))
    await thread.areply(stream(thread, agent, event, client_tools=["read_title"]))


@bot.on_message
async def answer(thread, message):
    tape.add("handled", message.actor, message.text, *(file.size for file in message.files))
    if message.text.startswith("Tell "):
        await thread.areply(story(message.actor, message.text.removeprefix("Tell ")))
    elif message.text == "Outage":
        raise RetryLater(600)
    elif message.text.startswith("Look up "):
        await thread.areply(look_up(message.actor, message.text.removeprefix("Look up ")))
    elif message.text == "Track":
        await thread.areply(track(message.actor, "Track"), markdown=True)
    elif message.text.startswith("Where am I"):
        await ask_agent(thread, message)
    elif message.text == "Person":
        await thread.aschedule("person", after=0.3)
    elif message.text == "Think":
        await go_on(message.actor, "Think")
    elif message.text == "Fail" and [message.actor, "Fail"] not in tape.read("go on"):
        raise ReplyRefused
    elif message.text.startswith("Echo "):
        await thread.areply(message.text.removeprefix("Echo "), markdown=True)
    elif message.text == "Refund":
        buttons = await thread.aapproval("refund", {}, choices=["approve", "deny"])
        await thread.areply("Shall I?", buttons=buttons)
    else:
        await thread.areply(f"Heard {message.text}")


@bot.on_timer("person")
def reply_as_a_person(thread, timer):
    thread.reply("Here I am", author="Dana")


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
        "{% for name in chats %}{% chat prefix name list=has_list %}{% endfor %}"
    )
    has_list = "list" in request.GET
    values = {"chats": request.GET.getlist("chat", [None]), "has_list": has_list}
    values["prefix"] = "/visitors/" if "visitors" in request.GET else "/chat/"
    context = Context(values) if "no_request" in request.GET else RequestContext(request, values)
    policy = "default-src 'self'; require-trusted-types-for 'script'"
    return HttpResponse(page.render(context), headers={"Content-Security-Policy": policy})


def client(request, name):
    return HttpResponse(
        f'<!doctype html><meta charset="utf-8"><title>Client</title>'
        f'<link rel="stylesheet" href="/static/{name}.css">'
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
    path("visitors/", web.urls(bot, identify=web.visitor)),
    path("static/<path:path>", serve, {"document_root": settings.STATIC_ROOT}),
]
wsgi, asgi = get_wsgi_application(), get_asgi_application()

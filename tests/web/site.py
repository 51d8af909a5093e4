"""A site with a web chat, whose agent asks the mock model. The header X-User signs a user in."""

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.urls import path
from pydantic_ai import Agent, RunContext

from chat_state import Card, Channel, Retry, Source, StoreConfig, ToolCall, TranscriptsConfig
from chat_state.contrib import web
from chat_state.contrib.pydantic_ai import stream
from tests.support.processes import Tape

wsgi, asgi = get_wsgi_application(), get_asgi_application()
agent = Agent("openai-responses:gpt-4o")
store = StoreConfig(
    concurrency="serial", transcripts=TranscriptsConfig(), lock_ttl=2, retry=Retry(delay=0.1)
)
bot = Channel("bot", delivery="background", store=store)


@agent.tool_plain
def look_up(order: int):
    return "sent"


@agent.tool
def track(context: RunContext):
    for step in ("packed", "sent"):
        context.deps.show(Card("parcel", {"step": step}, id="p"))
    context.deps.show(Source("https://shop.test/", "Shop"))


@agent.tool_plain(requires_approval=True)
def refund(order: int):
    Tape(settings.TAPE).add("refund", order)
    return "paid"


@bot.on_message
@bot.on_action("agent")
async def answer(thread, event):
    if getattr(event, "text", "").startswith("Wipe"):
        return await ask_to_wipe(thread, "Wipe it?", event.text)
    return await thread.areply(stream(thread, agent, event, deps=thread))


async def ask_to_wipe(thread, question, data, **terms):
    await thread.ashow(ToolCall("w", "wipe", {}, state="waiting"))
    buttons = await thread.aapproval("wipe", data, choices=["approve", "deny"], **terms)
    await thread.areply(question, buttons=buttons)


@bot.on_action("wipe")
async def wipe(thread, action):
    if action.data == "Wipe more":
        await thread.ashow(ToolCall("m", "more", {}, state="waiting"))
    if action.data:
        allowed = "staff" if action.data == "Wipe by staff" else None
        return await ask_to_wipe(thread, "Really?", "", allowed=allowed)
    await thread.ashow(ToolCall("w", "wipe", {}, result=action.choice))
    return await thread.areply("Done")


def by_header(request):
    return request.headers.get("X-User")


urlpatterns = [
    path("chat/", web.urls(bot, identify=by_header, show_tools=True)),
    path("private/chat/", web.urls(bot, identify=by_header, show_reasoning=True)),
]

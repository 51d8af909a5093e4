"""The README's agent. A header names the user, since its rival has no sessions either."""

from typing import Any

from django.core.asgi import get_asgi_application
from django.urls import path
from pydantic_ai import Agent

from chat_state import Channel, StoreConfig, Thread, TranscriptsConfig
from chat_state.contrib import web
from chat_state.contrib.pydantic_ai import stream

application = get_asgi_application()
agent = Agent("openai-responses:gpt-5.2", instructions="You are a shop's support.")
store = StoreConfig(concurrency="serial", transcripts=TranscriptsConfig())
support = Channel("support", delivery="background", store=store)


@support.on_message
@support.on_action("agent")
async def answer(thread: Thread, event: Any) -> None:
    await thread.areply(stream(thread, agent, event))


urlpatterns = [path("chat/", web.urls(support, identify=lambda request: request.headers["X-User"]))]

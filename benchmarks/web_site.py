"""The site that ``web`` starts. A reply's pieces are the times at which they were made."""

import asyncio
import time
from collections.abc import AsyncIterator

from django.core.asgi import get_asgi_application
from django.db import connection
from django.http import HttpRequest
from django.urls import path

from chat_state import Channel, Message, StoreConfig, Thread, TranscriptsConfig
from chat_state.contrib import web

application = get_asgi_application()
store = StoreConfig(concurrency="serial", transcripts=TranscriptsConfig())
bot = Channel("bot", delivery="background", store=store)


@bot.on_message
async def answer(thread: Thread, message: Message) -> None:
    async def pieces() -> AsyncIterator[str]:
        await asyncio.sleep(1)  # So that both readers are there.
        for _ in range(int(message.text)):
            yield f"{time.time():.6f} "
            await asyncio.sleep(0.02)

    await thread.areply(pieces())


def identify(request: HttpRequest) -> str:
    connection.ensure_connection()  # As reading a session would.
    # Each chat has its own user, since a user may hold only a few streams.
    return str(request.resolver_match and request.resolver_match.kwargs.get("name", "c"))


urlpatterns = [path("chat/", web.urls(bot, identify=identify))]

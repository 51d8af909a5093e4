"""Server-sent events, under WSGI and ASGI. A stream holds no turn and no database connection."""

import asyncio
import json
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.db import connections
from django.http import HttpRequest, StreamingHttpResponse

from chat_state.contrib.web.feed import Reader
from chat_state.contrib.web.view import View
from chat_state.process.testing import in_isolated_test
from chat_state.runtime.engine.shutdown import shutdown

# Proxies close a connection that is silent for long.
_COMMENT, _COMMENT_EVERY = ": \n\n", 15.0
Event = dict[str, Any] | str


class Encoder(ABC):
    """Turns each new view of a conversation into one protocol's events."""

    is_done = False
    pause = 0.0
    """The seconds to wait before the next view. If it is ever set, events are made off the loop."""

    @abstractmethod
    def events(self, view: View) -> Iterable[Event]:
        """Those that bring the client from the last view to this one."""

    @abstractmethod
    def cut(self) -> Iterable[Event]:
        """Those that end the stream early, so that it does not look finished."""


def respond(request: HttpRequest, reader: Reader, encoder: Encoder) -> StreamingHttpResponse:
    """Django would buffer all of a sync iterator under ASGI, and of an async one under WSGI."""
    reader.room.load()
    stream = _Stream(reader, encoder, can_wait=not in_isolated_test())
    content = stream.on_loop() if isinstance(request, ASGIRequest) else stream.blocking()
    headers = {"Cache-Control": "no-cache, no-store, no-transform", "X-Accel-Buffering": "no"}
    # With an encoding, GZipMiddleware leaves it alone. It would hold events back.
    headers["Content-Encoding"] = "identity"
    return StreamingHttpResponse(content, content_type="text/event-stream", headers=headers)


class _Stream:
    """A slow reader is given the newest view when it is ready, so nothing piles up for it."""

    def __init__(self, reader: Reader, encoder: Encoder, *, can_wait: bool) -> None:
        self._reader, self._encoder, self._can_wait = reader, encoder, can_wait
        self._comment_at = 0.0

    def blocking(self) -> Iterator[str]:
        changed = threading.Event()
        try:
            self._begin(changed.set)
            while not self._encoder.is_done:
                changed.clear()
                if text := self._next():
                    yield text
                if not self._encoder.is_done:
                    sleep(self._encoder.pause)
                    changed.wait(self._comment_at - monotonic())
        finally:
            self._reader.close()

    async def on_loop(self) -> AsyncIterator[str]:
        changed, loop = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(changed.set)

        try:
            await sync_to_async(self._begin)(wake)
            while not self._encoder.is_done:
                changed.clear()
                if (
                    text := await asyncio.to_thread(self._next)
                    if self._encoder.pause
                    else self._next()
                ):
                    yield text
                if not self._encoder.is_done:
                    await asyncio.sleep(self._encoder.pause)
                    timer = loop.call_later(self._comment_at - monotonic(), changed.set)
                    await changed.wait()
                    timer.cancel()
        finally:
            self._reader.close()

    def _begin(self, wake: Any) -> None:
        """In the request's thread, after all middleware, which may have used the database."""
        if self._can_wait:
            self._reader.follow(wake)
            for connection in connections.all(initialized_only=True):
                if not connection.in_atomic_block:
                    connection.close()

    def _next(self) -> str:
        encoder = self._encoder
        events = [*encoder.events(self._reader.room.view())]
        if not encoder.is_done and (shutdown.has_begun or not self._can_wait):
            events, encoder.is_done = [*events, *encoder.cut()], True
        text = "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events)
        if text or self._comment_at <= monotonic():
            self._comment_at = monotonic() + _COMMENT_EVERY
            return text or _COMMENT
        return ""

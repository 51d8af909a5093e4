"""Server-sent events, under WSGI and ASGI. A stream holds no turn and no database connection."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from time import monotonic, sleep

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.db import connections
from django.http import StreamingHttpResponse

from chat_state.contrib.pages.encoder import Encoder, Event
from chat_state.contrib.pages.feed import Reader
from chat_state.contrib.pages.identity import is_newcomer
from chat_state.contrib.pages.internals import release_request_thread
from chat_state.contrib.pages.sign_out import SignIn
from chat_state.contrib.pages.site import Visit
from chat_state.contrib.pages.wakeups import Wakeups
from chat_state.contrib.pages.wsgi_threads import waiting_streams
from chat_state.process.testing import in_isolated_test
from chat_state.runtime.engine.shutdown import shutdown

IDLE_LIFE = 300
"""The seconds that a stream lasts if it follows no answer.

Its client then connects again, with its newest cookies.
"""
# Proxies close a connection that is silent for long.
_COMMENT, _COMMENT_EVERY = ": \n\n", 15.0
# Under WSGI only a write shows that the client has gone, and so frees its thread.
_WSGI_COMMENT_EVERY = 1.0


def respond(visit: Visit, reader: Reader, encoder: Encoder) -> StreamingHttpResponse:
    """Stream the events that ``encoder`` makes of the chat, until it is done."""
    reader.room.load()
    return _Response(_Stream(visit, reader, encoder))


class _Response(StreamingHttpResponse):
    def __init__(self, stream: "_Stream") -> None:
        headers = {"Cache-Control": "no-cache, no-store, no-transform", "X-Accel-Buffering": "no"}
        # With an encoding, GZipMiddleware leaves it alone. It would hold events back.
        headers["Content-Encoding"] = "identity"
        super().__init__(stream.content(), content_type="text/event-stream", headers=headers)
        self._stream = stream

    def close(self) -> None:
        self._stream.close()  # Its generator cannot, if the client left before that started.
        super().close()


class _Stream:
    """Writes one encoder's events as server-sent events.

    A slow reader is given the newest view when it is ready, so nothing piles up for it.
    """

    def __init__(self, visit: Visit, reader: Reader, encoder: Encoder) -> None:
        self._reader, self._encoder = reader, encoder
        self._sign_in = SignIn(visit.request, visit.tag)
        self._is_isolated = in_isolated_test()
        self._is_newcomer = is_newcomer(visit.request)
        self._is_asgi = isinstance(visit.request, ASGIRequest)
        self._threads = 0 if self._is_asgi else waiting_streams.server_threads(visit.request)
        self._comment_at = 0.0
        self._wakeups = Wakeups(lambda: None)

    def content(self) -> Iterator[str] | AsyncIterator[str]:
        """Return the response's body: an async iterator under ASGI, and a sync one under WSGI.

        Django would buffer all of the other kind.
        """
        return self._on_loop() if self._is_asgi else self._blocking()

    def close(self) -> None:
        self._reader.close()
        self._wakeups.set_active(False)
        waiting_streams.discard(self)

    def _blocking(self) -> Iterator[str]:
        changed = threading.Event()
        try:
            self._begin(changed.set)
            while not self._encoder.is_done:
                changed.clear()
                if text := self._next():
                    yield text
                if not self._encoder.is_done:
                    sleep(self._encoder.pause)
                    for seconds in self._waits():
                        changed.wait(seconds)
                        changed.clear()
        finally:
            self.close()

    async def _on_loop(self) -> AsyncIterator[str]:
        changed, loop = asyncio.Event(), asyncio.get_running_loop()

        def interrupt() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(changed.set)

        try:
            await sync_to_async(self._begin)(interrupt)
            release_request_thread()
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
                    for seconds in self._waits():
                        timer = loop.call_later(seconds, changed.set)
                        await changed.wait()
                        timer.cancel()
                        changed.clear()
        finally:
            self.close()

    def _begin(self, interrupt: Callable[[], object]) -> None:
        """Start following the room, and close the request's database connections.

        This runs in the request's thread, after all middleware, which may have used the database.
        """
        self._wakeups = Wakeups(interrupt)
        if not self._is_isolated:
            self._reader.follow(self._wakeups)
            for connection in connections.all(initialized_only=True):
                if not connection.in_atomic_block:
                    connection.close()

    def _waits(self) -> Iterator[float]:
        return self._wakeups.waits(min(self._comment_at, self._sign_in.due_at))

    def _next(self) -> str:
        encoder, reader = self._encoder, self._reader
        may_read = (
            self._sign_in.is_still_valid(self._wakeups.wake) and not reader.room.is_unreadable
        )
        events = self._events() if may_read else []
        if not (encoder.is_done or (may_read and self._may_wait())):
            events, encoder.is_done = [*events, *encoder.cut()], True
        text = "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events)
        if text or self._comment_at <= monotonic():
            every = _COMMENT_EVERY if self._is_asgi else _WSGI_COMMENT_EVERY
            self._comment_at = monotonic() + every
            return text or _COMMENT
        return ""

    def _events(self) -> list[Event]:
        view, newer = self._reader.view()
        self._wakeups.set_active("running" in view.states)
        return [*self._encoder.events(view, newer)]

    def _may_wait(self) -> bool:
        if shutdown.has_begun or self._is_isolated or self._is_newcomer:
            return False
        return self._is_asgi or waiting_streams.add(
            self, self._threads * self._encoder.thread_share
        )

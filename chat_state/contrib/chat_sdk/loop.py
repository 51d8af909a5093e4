"""One event loop for the life of the process. A request's own would take its handlers with it."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")

# As long as gunicorn, by default, lets a worker take to stop.
_SHUTDOWN_WAIT = 30


class BackgroundLoop:
    """Starts on first use, and again after a fork."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()
        self._handlers: set[asyncio.Future[Any]] = set()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop, and wait for its result."""
        # In an empty context: the request's points at a thread that will soon be gone.
        return Context().run(asyncio.run_coroutine_threadsafe, work, self._started()).result()

    def keep(self, handler: Awaitable[Any]) -> None:
        """Let a handler go on after its request, and wait for it at exit."""
        task = asyncio.ensure_future(handler)
        self._handlers.add(task)
        task.add_done_callback(self._handlers.discard)

    def _started(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                name = "chat_state-loop"
                threading.Thread(target=self._loop.run_forever, name=name, daemon=True).start()
                # atexit would be too late: by then thread pools, and so stores, take no work.
                threading._register_atexit(self._finish)  # type: ignore[attr-defined]
            return self._loop

    def _finish(self) -> None:
        if running := set(self._handlers):
            self.run(asyncio.wait(running, timeout=_SHUTDOWN_WAIT))


background = BackgroundLoop()

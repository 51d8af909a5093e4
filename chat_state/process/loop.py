"""One event loop for the life of the process, so that a module-level async client works."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured

from chat_state.internals import async_to_sync_on
from chat_state.log import logger
from chat_state.process.blocking import report_blocking
from chat_state.process.connection_lookup import showing_connections_to_loop
from chat_state.process.forks import ResetOnFork
from chat_state.process.offload import UserCodeExecutor
from chat_state.process.threads import executor_pool
from chat_state.process.waiting import detach, run_on_loop

T = TypeVar("T")

_GREEN_THREADS = (
    "Async handlers cannot run under gevent or eventlet: their event loop would share one thread "
    "with the whole site, and Django would refuse all its ORM calls. Write the handler as a plain "
    "function, or use real threads, as with `gunicorn -k gthread`."
)


class SharedLoop(ResetOnFork):
    """The process's event loop, in a thread. It starts on first use, and again after a fork."""

    def _reset(self) -> None:
        self._starting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._unstarted: deque[Callable[[], object]] = deque()
        self._will_start = False

    def call(self, fn: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        """Run ``fn`` on the loop, and wait for its result.

        As with ``async_to_sync``, it has our context, and its ORM calls come back to this thread.
        """
        with async_to_sync_on(self.ensure_started()), showing_connections_to_loop():
            return async_to_sync(fn)(*args)

    def run_detached(self, work: Coroutine[Any, Any, T]) -> T:
        """Run ``work`` in an empty context, so that the tasks which it starts can outlive us."""
        loop = self.ensure_started()
        return Context().run(asyncio.run_coroutine_threadsafe, work, loop).result()

    def start_greenlet(self, work: Callable[[], object]) -> None:
        """Have ``work`` run on the loop, in an empty context. It must handle its own errors."""
        loop = self.ensure_started()
        self._unstarted.append(work)
        if not self._will_start:  # To wake the loop takes a system call, and hands over the GIL.
            self._will_start = True
            loop.call_soon_threadsafe(self._start_all, context=Context())

    def _start_all(self) -> None:
        self._will_start = False
        for _ in range(len(self._unstarted)):
            detach(run_on_loop(self._unstarted.popleft()), Context())

    def ensure_started(self) -> asyncio.AbstractEventLoop:
        if self._loop:
            return self._loop
        with self._starting:
            if self._loop is None:
                started: Future[asyncio.AbstractEventLoop] = Future()
                args = started, threading.get_native_id()
                threading.Thread(
                    target=_run, args=args, name="chat_state-loop", daemon=True
                ).start()
                self._loop = started.result()
            return self._loop


def _run(started: Future[asyncio.AbstractEventLoop], starters_thread: int) -> None:
    if threading.get_native_id() == starters_thread:
        logger.error(_GREEN_THREADS)  # A turn's own record leaves an error's message out.
        started.set_exception(ImproperlyConfigured(_GREEN_THREADS))
        return
    loop = asyncio.new_event_loop()
    loop.set_default_executor(UserCodeExecutor(executor_pool))
    loop.call_soon(started.set_result, loop)
    report_blocking(loop)
    while True:
        # A handler that raises one of these stops the loop, though its task keeps the error.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


shared_loop = SharedLoop()

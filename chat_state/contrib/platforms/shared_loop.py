"""Runs an async SDK's handlers on the process's shared event loop.

On a request's own loop they would end with the request.
"""

import asyncio
import os
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

from chat_state.internals import before_threads_end
from chat_state.process.loop import shared_loop

T = TypeVar("T")

# As long as gunicorn, by default, lets a worker take to stop.
_SHUTDOWN_WAIT = 30

_handlers: set[asyncio.Future[Any]] = set()
os.register_at_fork(after_in_child=_handlers.clear)


def run_on_shared_loop(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from sync code. The tasks that it starts can outlive the request."""
    return shared_loop.run_detached(work)


def keep_running(handler: Awaitable[Any]) -> None:
    """Let a handler go on after its request, and wait for it at exit."""
    task = asyncio.ensure_future(handler)
    _handlers.add(task)
    task.add_done_callback(_handlers.discard)


def _finish() -> None:
    if running := set(_handlers):
        run_on_shared_loop(asyncio.wait(running, timeout=_SHUTDOWN_WAIT))


before_threads_end(_finish)

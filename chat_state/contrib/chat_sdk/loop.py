"""Keeps chat-sdk's handlers running on the shared loop.

On a request's own loop they would end with the request.
"""

import asyncio
import os
from collections.abc import Awaitable
from typing import Any

from chat_state.internals import before_threads_end
from chat_state.process.loop import shared_loop

# As long as gunicorn, by default, lets a worker take to stop.
_SHUTDOWN_WAIT = 30

_handlers: set[asyncio.Future[Any]] = set()
os.register_at_fork(after_in_child=_handlers.clear)


def keep(handler: Awaitable[Any]) -> None:
    """Let a handler go on after its request, and wait for it at exit."""
    task = asyncio.ensure_future(handler)
    _handlers.add(task)
    task.add_done_callback(_handlers.discard)


def _finish() -> None:
    if running := set(_handlers):
        shared_loop.run_detached(asyncio.wait(running, timeout=_SHUTDOWN_WAIT))


before_threads_end(_finish)

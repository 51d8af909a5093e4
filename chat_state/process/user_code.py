"""Calls a user's function, sync or async, from a thread or from a greenlet."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable, iscoroutine
from typing import Any, TypeVar

from asgiref.sync import iscoroutinefunction

from chat_state.process.loop import shared_loop
from chat_state.process.offload import start_user_code
from chat_state.process.time_limit import TimeLimit
from chat_state.process.waiting import (
    Caller,
    await_,
    caller,
    in_greenlet,
    new_task,
    result_of,
    run_with_caller,
    wait,
)

T = TypeVar("T")


class Stopped(Exception):
    """A user's coroutine was told to stop, and has been cancelled."""


def call_user(
    fn: Callable[..., Any],
    *args: Any,
    limit: TimeLimit | None = None,
    waits_if_stopped: bool = False,
) -> Any:
    """Call a user's function, sync or async, and return its result.

    A sync function gets a thread, and a coroutine an event loop, if this code has none.

    With a ``limit``, a coroutine is cancelled by that, and not by our caller's cancellation. It
    is then left to clean up by itself, unless this ``waits_if_stopped``.
    """
    call = partial(_call, limit, fn, args)
    needs_thread = in_greenlet() and not iscoroutinefunction(fn)
    result = result_of(result_of(start_user_code(call))) if needs_thread else call()
    if not isawaitable(result):
        return result
    if not in_greenlet():
        # The task comes back whole: a cancellation that escaped would lose its type and traceback.
        as_task = partial(_run_as_task, result, limit, waits_if_stopped)
        return shared_loop.call(run_with_caller, Caller(), as_task).result()
    if limit:
        return _run_as_task(result, limit, waits_if_stopped).result()
    if (cancellation := caller().cancellation) and iscoroutine(result):
        result.close()
        raise cancellation
    return await_(result)


def _call(limit: TimeLimit | None, fn: Callable[..., T], args: tuple[Any, ...]) -> T:
    if limit:
        limit.start_clock()
    return fn(*args)


def _run_as_task(
    work: Awaitable[T], limit: TimeLimit | None, waits_if_stopped: bool
) -> asyncio.Future[T]:
    """Wait until ``work`` is done, or its limit says to stop it."""
    task = new_task(work) if iscoroutine(work) else asyncio.ensure_future(work)
    while not task.done():
        if limit is None:
            wait(task)
        elif limit.stopped.done() or (left := limit.time_left()) <= 0:
            task.cancel()
            if waits_if_stopped:
                wait(task)
            raise Stopped
        else:
            wait(task, limit.stopped, timeout=left)
    return task

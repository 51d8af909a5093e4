"""Every private name of Python, Django and asgiref that we rely on. Each has a test."""

import asyncio
import ctypes
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any, TypeVar

from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import QuerySet

T = TypeVar("T")


def opened_by_test_case(connection: BaseDatabaseWrapper) -> list[bool]:
    """For each open ``atomic`` block, outermost first: whether a test case opened it."""
    return [bool(block._from_testcase) for block in connection.atomic_blocks]  # type: ignore[attr-defined]


def thread_waiting_for_loop() -> threading.Thread | None:
    """The thread that is blocked in ``async_to_sync`` until the running coroutine ends."""
    executor = getattr(AsyncToSync.executors, "current", None)
    return None if executor is None or executor._broken else executor._work_thread


def delete_in_one_statement(rows: QuerySet[Any]) -> int:
    """``delete()`` would select first if a receiver listens, and so lose our conditions."""
    return rows._raw_delete(rows.db)


@contextmanager
def async_to_sync_on(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """In this block ``async_to_sync`` uses this running loop, instead of making one."""
    own, before = vars(SyncToAsync.threadlocal), dict(vars(SyncToAsync.threadlocal))
    # With no task_context, the cancellation of a request does not reach the coroutine.
    own.update(main_event_loop=loop, main_event_loop_pid=os.getpid(), task_context=None)
    try:
        yield
    finally:
        own.clear()
        own.update(before)


def keeping_the_waiting_thread(work: Awaitable[T]) -> Coroutine[Any, Any, T]:
    """``work``, whose ``sync_to_async`` calls go to our waiting thread from any context."""
    executor = getattr(AsyncToSync.executors, "current", None)

    async def run() -> T:
        AsyncToSync.executors.current = executor
        return await work

    return run()


def send_sync_calls_to(executor: Executor) -> None:
    """Have it make the ``sync_to_async`` calls of this task, and of the tasks that this starts."""
    SyncToAsync.thread_sensitive_context.set(context := ThreadSensitiveContext())
    SyncToAsync.context_to_thread_executor[context] = executor  # type: ignore[assignment,unused-ignore]


def before_threads_end(hook: Callable[[], object]) -> None:
    """Call ``hook`` at exit. ``atexit`` would be too late: by then executors take no work."""
    import concurrent.futures.thread  # noqa: F401, PLC0415  # Its own hook must run after ours.

    threading._register_atexit(hook)  # type: ignore[attr-defined]


def call_in_main_thread(call: Callable[[], object]) -> None:
    """Have the main thread call it before the next Python code that it runs. Does not wait."""
    ctypes.pythonapi.Py_AddPendingCall(_as_c_function(call), None)


@cache  # It must stay alive until it has been called.
def _as_c_function(call: Callable[[], object]) -> object:
    def run(argument: object) -> int:
        call()
        return 0

    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(run)


def frame_of_thread(ident: int) -> FrameType:
    """The innermost call that the thread is in."""
    return sys._current_frames()[ident]


def database_guard() -> object:
    """What a test framework has put in the way of new connections, or else Django's own method."""
    return BaseDatabaseWrapper.ensure_connection

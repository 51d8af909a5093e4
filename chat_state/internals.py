"""Every private name of Python, Django and asgiref that we rely on. Each has a test."""

import asyncio
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import Context
from functools import cache
from types import FrameType
from typing import Any, TypeVar

from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext, _restore_context
from django.conf import settings
from django.core import mail
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import QuerySet

T = TypeVar("T")

_cached_settings = vars(settings)


def opened_by_test_case(connection: BaseDatabaseWrapper) -> list[bool]:
    """For each open ``atomic`` block, outermost first: whether a test case opened it."""
    return [bool(block._from_testcase) for block in connection.atomic_blocks]  # type: ignore[attr-defined]


def executor_of_waiting_thread() -> Executor | None:
    """Return the executor of the thread that waits in ``async_to_sync`` for the running coroutine.

    Returns None if no thread is waiting.
    """
    executor = getattr(AsyncToSync.executors, "current", None)
    return None if executor is None or executor._broken else executor


def thread_waiting_for_loop() -> threading.Thread | None:
    """Return the thread that is blocked in ``async_to_sync`` for the running coroutine, if any."""
    return getattr(executor_of_waiting_thread(), "_work_thread", None)


def forget_waiting_thread() -> None:
    """Stop this context from sending ``sync_to_async`` calls to the thread in ``async_to_sync``."""
    AsyncToSync.executors.current = None


def run_in_context(context: Context, call: Callable[[], T]) -> T:
    """As ``context.run``, but the ``asgiref.Local``s that another thread set are visible too."""

    def run() -> T:
        _restore_context(context)
        return call()

    return context.run(run)


running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
"""Like ``asyncio.get_running_loop``, but returns None if no loop is running."""


def default_executor(loop: asyncio.AbstractEventLoop) -> Executor | None:
    """Return the loop's default executor, if it has one yet. uvloop does not expose it."""
    return getattr(loop, "_default_executor", None)


def calling_frame() -> FrameType:
    """Return the caller's stack frame."""
    return sys._getframe(1)


def delete_in_one_statement(rows: QuerySet[Any]) -> int:
    """Delete the rows with a single ``DELETE``, and return their count.

    ``delete()`` would select first if a signal has a receiver, and then delete without our
    conditions.
    """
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


def send_sync_calls_to(executor: Executor) -> None:
    """Have ``executor`` run the ``sync_to_async`` calls of this task and of the tasks it starts."""
    SyncToAsync.thread_sensitive_context.set(context := ThreadSensitiveContext())
    SyncToAsync.context_to_thread_executor[context] = executor  # type: ignore[assignment,unused-ignore]


def before_threads_end(hook: Callable[[], object]) -> None:
    """Call ``hook`` at exit. ``atexit`` would be too late: by then executors take no work."""
    import concurrent.futures.thread  # noqa: F401, PLC0415  # Its own hook must run after ours.

    threading._register_atexit(hook)  # type: ignore[attr-defined]


def call_in_main_thread(call: Callable[[], object]) -> None:
    """Have the main thread run ``call`` before its next Python code. Does not wait for that."""
    ctypes.pythonapi.Py_AddPendingCall(_as_c_function(call), None)


@cache  # It must stay alive until it has been called.
def _as_c_function(call: Callable[[], object]) -> object:
    def run(argument: object) -> int:
        call()
        return 0

    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(run)


def frame_of_thread(ident: int) -> FrameType:
    """Return the innermost stack frame of the thread with this id."""
    return sys._current_frames()[ident]


def database_guard() -> object:
    """Return ``ensure_connection``: Django's own, or a test framework's that blocks connections."""
    return BaseDatabaseWrapper.ensure_connection


def setting(name: str, default: Any) -> Any:
    """As ``getattr(settings, name, default)``, which is slow for a setting that is not there.

    The default goes into Django's own cache, which is cleared whenever the setting is changed.
    """
    if name not in _cached_settings:
        return _cached_settings.setdefault(name, getattr(settings, name, default))
    return _cached_settings[name]


def in_test_run() -> bool:
    """Whether Django's test environment is set up, which is what gives ``mail`` an outbox."""
    return "outbox" in vars(mail)

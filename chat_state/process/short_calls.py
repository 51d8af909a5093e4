"""Runs a project's short sync code, such as a signal's receivers, for greenlets: in batches."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from logging import LogRecord
from typing import Any, TypeVar

from chat_state.internals import run_in_context, thread_waiting_for_loop
from chat_state.log import logger
from chat_state.process.batching import Batcher
from chat_state.process.offload import in_thread
from chat_state.process.threads import helper_pool, settle, store_pool
from chat_state.process.transactions import transactions_around_loop
from chat_state.process.turn_connections import as_user_call
from chat_state.process.waiting import in_greenlet, result_of, wait

T = TypeVar("T")
Call = Callable[[], Any]

# After so long, the rest of a batch no longer waits behind a slow call.
_PATIENCE = 0.05


def call_short(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call it where it may block, and may use the ORM."""
    call = partial(_with_connections, partial(fn, *args, **kwargs))
    if not in_greenlet() or transactions_around_loop():
        return in_thread(_batcher, call)
    in_context = partial(run_in_context, copy_context(), call)
    if thread_waiting_for_loop():  # It may be one of the pool's, and so may all the others.
        return result_of(helper_pool.submit(in_context))
    return result_of(_batcher.call(in_context))  # type: ignore[no-any-return]


def keep_logging_off_loops() -> None:
    """A project's log handlers may send mail, or use the ORM."""
    handle = logger.handle

    def handle_off_loop(record: LogRecord) -> None:
        call_short(handle, record) if in_greenlet() else handle(record)

    logger.handle = handle_off_loop  # type: ignore[method-assign]


def _with_connections(call: Callable[[], T]) -> T:
    with as_user_call():
        return call()


def _run_all(calls: list[Call]) -> list[Future[Any]]:
    outcomes: list[Future[Any]] = [Future() for _ in calls]
    left, pool = deque(zip(outcomes, calls, strict=True)), store_pool(_batcher)

    def work() -> None:
        with suppress(IndexError):  # None is left.
            while True:
                settle(*left.popleft())

    wait(pool.submit(work), timeout=_PATIENCE)
    for _ in range(len(left)):
        pool.submit(work)
    return outcomes


_batcher: Batcher[Call, Future[Any]] = Batcher(_run_all, most=256)

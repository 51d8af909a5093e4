"""Runs a project's short sync code, such as a signal's receivers, for greenlets: in batches."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from logging import LogRecord
from typing import Any, TypeVar, cast

from chat_state.internals import run_in_context, thread_waiting_for_loop
from chat_state.log import logger
from chat_state.process.batching import Batcher
from chat_state.process.offload import in_thread
from chat_state.process.threads import helper_pool, store_pool
from chat_state.process.transactions import transactions_around_loop
from chat_state.process.turn_connections import as_user_call
from chat_state.process.waiting import Flag, in_greenlet, wait

T = TypeVar("T")

# After so long, the rest of a batch no longer waits behind a slow call.
_PATIENCE = 0.05


class _ShortCall(Flag):
    """A call, and a flag that is set once the call has been made.

    A ``Future`` would cost more than most such calls.
    """

    __slots__ = ("_call", "_context", "error", "result")

    def __init__(self, call: Callable[[], Any]) -> None:
        super().__init__()
        self._call, self._context = call, copy_context()
        self.error: BaseException | None = None

    def make(self) -> None:
        try:
            self.result = run_in_context(self._context, self._call)
        except BaseException as error:
            self.error = error
        self.set()


def call_short(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call ``fn`` in a thread where it may block and use the ORM, and return its result."""

    def with_connections() -> T:
        with as_user_call():
            return fn(*args, **kwargs)

    if not in_greenlet() or transactions_around_loop():
        return in_thread(_batcher, with_connections)
    call = _ShortCall(with_connections)
    # A thread that waits for this loop may be one of the pool's, and so may all the others.
    helper_pool.submit(call.make) if thread_waiting_for_loop() else _batcher.call(call)
    if not call.done():
        wait(call)
    if call.error is not None:
        raise call.error
    return cast(T, call.result)


def keep_logging_off_loops() -> None:
    """Have greenlets log from a thread: a project's log handlers may send mail, or use the ORM."""
    handle = logger.handle

    def handle_off_loop(record: LogRecord) -> None:
        call_short(handle, record) if in_greenlet() else handle(record)

    logger.handle = handle_off_loop  # type: ignore[method-assign]


def _run_all(calls: list[_ShortCall]) -> list[None]:
    left, pool = deque(calls), store_pool(_batcher)

    def work() -> None:
        with suppress(IndexError):  # None is left.
            while True:
                left.popleft().make()

    wait(pool.submit(work), timeout=_PATIENCE)
    for _ in range(len(left)):
        pool.submit(work)
    return [None] * len(calls)


_batcher: Batcher[_ShortCall, None] = Batcher(_run_all, most=256)

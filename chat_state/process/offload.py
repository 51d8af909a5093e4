"""Moves a call away from an async caller: to a task, or if it blocks, to a thread."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import partial, wraps
from inspect import getattr_static, iscoroutinefunction, isfunction, isgenerator
from itertools import islice
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

from asgiref.sync import sync_to_async

from chat_state.internals import default_executor, run_in_context, thread_waiting_for_loop
from chat_state.process.threads import Pool, executor_pool, handler_pool, settle, store_pool
from chat_state.process.transactions import transactions_around_loop, using
from chat_state.process.turn_connections import UserCall, running_turn
from chat_state.process.waiting import (
    AnyFuture,
    Caller,
    detach,
    in_greenlet,
    result_of,
    run_with_caller,
)

P = ParamSpec("P")
T = TypeVar("T")

_loops_with_our_executor: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


async def run_shielded(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """As ``run_on_loop``, but a cancelled caller leaves at once, and ``fn`` goes on."""
    running = run_with_caller(state := Caller(), partial(fn, *args, **kwargs))
    if thread_waiting_for_loop() or transactions_around_loop():
        return await running  # ``fn`` uses that thread or transaction, which ends with the caller.
    state.transactions = []
    try:
        return await asyncio.shield(detach(running))
    finally:
        state.has_left = True


def in_thread(owner: object, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a function of ours that blocks. A greenlet has it done in the pool of ``owner``."""
    if not in_greenlet():
        return fn(*args, **kwargs)
    call = partial(fn, *args, **kwargs)
    if joined := _in_transaction(call):
        return result_of(result_of(joined))
    return result_of(store_pool(owner).submit(_in_context(call)))


def move_methods_to_threads(cls: type, may_block: Callable[[str], bool]) -> None:
    """Have a greenlet use ``in_thread`` for each public method whose module ``may_block``."""
    for name in dir(cls):
        method = getattr_static(cls, name)
        is_sync = isfunction(method) and not iscoroutinefunction(method)
        is_new = is_sync and not (name.startswith("_") or hasattr(method, "runs_in_thread"))
        if is_new and may_block(method.__module__):
            setattr(cls, name, _moved_to_thread(method))


def _moved_to_thread(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: object, /, *args: Any, **kwargs: Any) -> Any:
        result = in_thread(self, method, self, *args, **kwargs)
        return _read_in_thread(self, result) if isgenerator(result) else result

    call.runs_in_thread = True  # type: ignore[attr-defined]
    return call


def _read_in_thread(owner: object, items: Iterator[T]) -> Iterator[T]:
    while found := in_thread(owner, lambda: [*islice(items, 1)]):
        yield found[0]


def start_user_code(fn: Callable[[], T], pool: Pool = handler_pool) -> AnyFuture[Future[T]]:
    """Start a user's sync function from an event loop. It may block for long, and use the ORM."""
    return _in_transaction(fn) or UserCall.in_context().start(
        pool, _in_context(partial(_outcome_of, fn))
    )


class UserCodeExecutor(ThreadPoolExecutor):
    """An executor whose calls are part of the running turn, as a sync step is.

    It serves ``run_in_executor``. It subclasses ``ThreadPoolExecutor`` since a loop's default
    executor must, but starts none of that class's threads.
    """

    def __init__(self, pool: Pool = handler_pool, outside_turns: Executor | None = None) -> None:
        super().__init__()
        self._pool, self._outside_turns = pool, outside_turns

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._outside_turns:
            self._outside_turns.shutdown(wait, cancel_futures=cancel_futures)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if self._outside_turns and running_turn.get() is None:
            return self._outside_turns.submit(fn, *args, **kwargs)
        call = partial(fn, *args, **kwargs)
        # Frameworks pass a context's ``run``, in which no ``asgiref.Local`` would be visible.
        if isinstance(context := getattr(call.func, "__self__", None), Context):
            inner, *arguments = call.args
            call = partial(run_in_context, context, partial(inner, *arguments, **call.keywords))
        result: Future[T] = Future()
        start_user_code(partial(settle, result, call), self._pool)
        return result


def install_turn_executor(loop: asyncio.AbstractEventLoop) -> None:
    """Make a turn's ``to_thread`` calls on this loop part of that turn. Others go on as before."""
    if loop not in _loops_with_our_executor:
        _loops_with_our_executor.add(loop)
        theirs = default_executor(loop) or ThreadPoolExecutor(thread_name_prefix="asyncio")
        if not isinstance(theirs, UserCodeExecutor):
            loop.set_default_executor(UserCodeExecutor(executor_pool, theirs))


def _in_context(call: Callable[[], T]) -> Callable[[], T]:
    return partial(run_in_context, copy_context(), call)


def _outcome_of(call: Callable[[], T]) -> Future[T]:
    """Make the call, and return its result or its error in a finished future.

    Unwrapped, asyncio would replace or refuse some kinds of exception.
    """
    outcome: Future[T] = Future()
    settle(outcome, call)
    return outcome


def _in_transaction(call: Callable[[], T]) -> asyncio.Future[Future[T]] | None:
    """Start the call in the transactions that are around this loop, if there are any."""
    shared = transactions_around_loop()
    if not shared:
        return None

    def joined() -> Future[T]:
        with using(shared):
            return _outcome_of(call)

    return detach(sync_to_async(joined)())

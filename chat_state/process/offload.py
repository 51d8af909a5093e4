"""One hop from a coroutine to a thread, which sees the coroutine's language and other context."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import partial
from typing import Any, ParamSpec, TypeVar

from asgiref.sync import sync_to_async

from chat_state.internals import run_in_context
from chat_state.process.threads import Pool, handler_pool, settle, store_pool
from chat_state.process.transactions import transactions_around_loop, using
from chat_state.process.turn_connections import UserCall

P = ParamSpec("P")
T = TypeVar("T")


def offload(
    store: object, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> asyncio.Future[T]:
    call = partial(fn, *args, **kwargs)
    return _in_transaction(call) or asyncio.wrap_future(store_pool(store).submit(_in_context(call)))


def offload_user_code(fn: Callable[[], T], pool: Pool = handler_pool) -> asyncio.Future[Future[T]]:
    """Start a user's sync function, which may block for long and may use the ORM.

    Its outcome comes wrapped, since asyncio would replace or refuse some kinds of exception.
    """

    def call() -> Future[T]:
        settle(outcome := Future[T](), fn)
        return outcome

    return _in_transaction(call) or asyncio.wrap_future(
        UserCall.in_context().start(pool, _in_context(call))
    )


class UserCodeExecutor(ThreadPoolExecutor):
    """For ``run_in_executor``: its calls are part of the running turn, as a sync step is.

    A loop's default executor must be of the base class. It starts none of that class's threads.
    """

    def __init__(self, pool: Pool = handler_pool) -> None:
        super().__init__()
        self._pool = pool

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        call = partial(fn, *args, **kwargs)
        # Frameworks pass a context's ``run``, in which no ``asgiref.Local`` would be visible.
        if isinstance(context := getattr(call.func, "__self__", None), Context):
            inner, *arguments = call.args
            call = partial(run_in_context, context, partial(inner, *arguments, **call.keywords))
        result: Future[T] = Future()
        started = offload_user_code(partial(settle, result, call), self._pool)
        _running.add(started)
        started.add_done_callback(_running.discard)
        return result


# A loop keeps only weak references to its tasks.
_running: set[asyncio.Future[Any]] = set()


def _in_context(call: Callable[[], T]) -> Callable[[], T]:
    return partial(run_in_context, copy_context(), call)


def _in_transaction(call: Callable[[], T]) -> asyncio.Future[T] | None:
    shared = transactions_around_loop()
    if not shared:
        return None

    def joined() -> T:
        with using(shared):
            return call()

    return asyncio.ensure_future(sync_to_async(joined)())

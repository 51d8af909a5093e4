"""One hop from a coroutine to a thread."""

import asyncio
import contextvars
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django.db import close_old_connections

from chat_state.process.threads import Pool, handler_pool, store_pool
from chat_state.process.transactions import joining, transactions_around_loop

P = ParamSpec("P")
T = TypeVar("T")


def offload(
    store: object, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> asyncio.Future[T]:
    """Start a call that talks to this store."""
    call = partial(fn, *args, **kwargs)
    return _in_transaction(call) or _in_pool(store_pool(store), call)


def offload_user_code(fn: Callable[..., T], /, *args: Any) -> asyncio.Future[T]:
    """Start a user's sync function, which may block for long and may use the ORM."""

    def call() -> T:
        try:
            return fn(*args)
        finally:
            close_old_connections()

    return _in_transaction(partial(fn, *args)) or _in_pool(handler_pool, call)


def _in_pool(pool: Pool, call: Callable[[], T]) -> asyncio.Future[T]:
    """As ``wrap_future`` of ``submit``, at half the cost."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    future: asyncio.Future[T] = loop.create_future()

    def settle(result: T, error: BaseException | None) -> None:
        if isinstance(error, StopIteration):  # No future takes that.
            error = RuntimeError("The call raised StopIteration.").with_traceback(
                error.__traceback__
            )
        if not future.done():
            future.set_exception(error) if error else future.set_result(result)

    def finish(result: T, error: BaseException | None) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            loop.call_soon_threadsafe(settle, result, error)

    pool.put(lambda: future.cancelled() or context.run(call), finish)
    return future


def _in_transaction(call: Callable[[], T]) -> asyncio.Future[T] | None:
    shared = transactions_around_loop()
    if not shared:
        return None

    def joined() -> T:
        with joining(shared):
            return call()

    return asyncio.ensure_future(sync_to_async(joined)())

"""One hop from a coroutine to a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import ParamSpec, TypeVar

from asgiref.sync import sync_to_async

from chat_state.process.handler_connections import own_connections
from chat_state.process.threads import Pool, handler_pool, store_pool
from chat_state.process.transactions import transactions_around_loop, using

P = ParamSpec("P")
T = TypeVar("T")


def offload(
    store: object, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> asyncio.Future[T]:
    call = partial(fn, *args, **kwargs)
    return _in_transaction(call) or _in_pool(store_pool(store), call)


def offload_user_code(fn: Callable[[], T]) -> asyncio.Future[Future[T]]:
    """Start a user's sync function, which may block for long and may use the ORM.

    Its outcome comes wrapped, since asyncio would replace or refuse some kinds of exception.
    """

    def call() -> Future[T]:
        outcome: Future[T] = Future()
        try:
            outcome.set_result(fn())
        except BaseException as error:
            outcome.set_exception(error)
        return outcome

    def call_and_clean_up() -> Future[T]:
        with own_connections():
            return call()

    return _in_transaction(call) or _in_pool(handler_pool, call_and_clean_up)


def _in_pool(pool: Pool, call: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(pool.submit(partial(copy_context().run, call)))


def _in_transaction(call: Callable[[], T]) -> asyncio.Future[T] | None:
    shared = transactions_around_loop()
    if not shared:
        return None

    def joined() -> T:
        with using(shared):
            return call()

    return asyncio.ensure_future(sync_to_async(joined)())

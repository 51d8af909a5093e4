"""Lets logic be written once, as a coroutine, for both sync and async entry points.

The coroutine does all its waiting through a ``Caller``. The blocking caller never suspends,
so ``run_blocking`` needs no event loop.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from inspect import isawaitable
from typing import Any, ParamSpec, TypeVar, cast

from asgiref.sync import async_to_sync, iscoroutinefunction

from chat_state.process.offload import offload, offload_user_code

P = ParamSpec("P")
T = TypeVar("T")


class Overdue(Exception):
    """A user's coroutine outran its time, and has been cancelled."""


class Caller(ABC):
    """How logic waits: by blocking its thread, or on an event loop."""

    cancellation: asyncio.CancelledError | None = None
    """A cancellation that has arrived, and is put off until the logic has ended."""

    @abstractmethod
    async def store(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function of ours that talks to a store."""

    @abstractmethod
    async def user(
        self, fn: Callable[..., Any], *args: Any, timeout: float | None = None, shield: bool = False
    ) -> Any:
        """Call a user's function, sync or async. ``shield`` hides our cancellation from it."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None:
        """Wait."""


class BlockingCaller(Caller):
    """Does everything in the calling thread."""

    async def store(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return fn(*args, **kwargs)

    async def user(
        self, fn: Callable[..., Any], *args: Any, timeout: float | None = None, shield: bool = False
    ) -> Any:
        result = fn(*args)
        if not isawaitable(result):
            return result
        # A cancellation that escaped async_to_sync would lose its type and traceback.
        return async_to_sync(LoopCaller().settle)(result, timeout, shield).result()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251  # There is no loop to block.


class LoopCaller(Caller):
    """Never walks away from a thread: it would go on, holding a lease that nobody ends."""

    async def store(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._outlast(offload(fn, *args, **kwargs))

    async def user(
        self, fn: Callable[..., Any], *args: Any, timeout: float | None = None, shield: bool = False
    ) -> Any:
        if iscoroutinefunction(fn):
            result = fn(*args)
        else:
            result = await self._outlast(offload_user_code(fn, *args))
        if not isawaitable(result):
            return result
        return (await self.settle(result, timeout, shield)).result()

    async def sleep(self, seconds: float) -> None:
        if self.cancellation:
            raise self.cancellation
        await asyncio.sleep(seconds)

    async def settle(
        self, work: Awaitable[T], timeout: float | None, shield: bool
    ) -> asyncio.Future[T]:
        """Wait until ``work`` is done, and note a cancellation that comes meanwhile."""
        task = asyncio.ensure_future(work)
        deadline = None if timeout is None else time.monotonic() + timeout
        while not task.done():
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                task.cancel()
                raise Overdue
            try:
                await asyncio.wait([task], timeout=left)
            except asyncio.CancelledError as cancellation:
                self.cancellation = cancellation
                if not shield:
                    task.cancel()
        return task

    async def _outlast(self, future: asyncio.Future[T]) -> T:
        return (await self.settle(future, None, shield=True)).result()


def run_blocking(logic: Callable[[Caller], Coroutine[Any, Any, T]]) -> T:
    try:
        logic(BlockingCaller()).send(None)
    except StopIteration as done:
        return cast(T, done.value)
    raise AssertionError("The logic awaited something other than its caller")


async def run_on_loop(logic: Callable[[Caller], Coroutine[Any, Any, T]]) -> T:
    caller = LoopCaller()
    try:
        return await logic(caller)
    finally:
        if caller.cancellation:
            raise caller.cancellation

"""Lets logic be written once, as a coroutine, for both sync and async entry points.

The coroutine does all its waiting through a ``Caller``. The blocking caller never suspends,
so ``run_blocking`` needs no event loop.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from inspect import isawaitable
from typing import Any, ParamSpec, TypeVar, cast

from asgiref.sync import iscoroutinefunction

from chat_state.internals import thread_waiting_for_loop
from chat_state.process.loop import shared_loop
from chat_state.process.offload import offload, offload_user_code
from chat_state.process.time_limit import TimeLimit
from chat_state.process.transactions import transactions_around_loop

P = ParamSpec("P")
T = TypeVar("T")
Logic = Callable[["Caller"], Coroutine[Any, Any, T]]

# A loop keeps only weak references to its tasks.
_detached: set[asyncio.Task[Any]] = set()


class Stopped(Exception):
    """A user's coroutine was told to stop, and has been cancelled."""


def _call(limit: TimeLimit | None, fn: Callable[..., T], args: tuple[Any, ...]) -> T:
    if limit:
        limit.start_clock()
    return fn(*args)


class Caller(ABC):
    """How logic waits: by blocking its thread, or on an event loop."""

    cancellation: asyncio.CancelledError | None = None
    """A cancellation that has arrived, and is put off until the logic has ended."""
    has_left = False
    """Whether whoever started the logic has stopped waiting for it."""

    @abstractmethod
    async def store(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function of ours that talks to a store."""

    @abstractmethod
    async def user(self, fn: Callable[..., Any], *args: Any, limit: TimeLimit | None = None) -> Any:
        """Call a user's function, sync or async.

        With a ``limit``, a coroutine is cancelled by that, and not by our own cancellation.
        """

    @abstractmethod
    async def sleep(self, seconds: float) -> None:
        """Wait."""


class BlockingCaller(Caller):
    """Does everything in the calling thread, but for coroutines, which go to the shared loop."""

    async def store(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return fn(*args, **kwargs)

    async def user(self, fn: Callable[..., Any], *args: Any, limit: TimeLimit | None = None) -> Any:
        result = _call(limit, fn, args)
        if not isawaitable(result):
            return result
        # The task comes back whole: a cancellation that escaped would lose its type and traceback.
        return shared_loop.call(LoopCaller(None).settle, result, limit).result()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251  # There is no loop to block.


class LoopCaller(Caller):
    """Waits for a thread even when cancelled, so that the thread's lease is released."""

    def __init__(self, store: object) -> None:
        self._store = store

    async def store(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.wait_out(offload(self._store, fn, *args, **kwargs))

    async def user(self, fn: Callable[..., Any], *args: Any, limit: TimeLimit | None = None) -> Any:
        if iscoroutinefunction(fn):
            result = _call(limit, fn, args)
        else:
            outcome = await self.wait_out(offload_user_code(partial(_call, limit, fn, args)))
            # On some Pythons, ``result()`` takes an exception that is false for none.
            if (error := outcome.exception()) is not None:
                raise error
            result = outcome.result()
        if not isawaitable(result):
            return result
        return (await self.settle(result, limit)).result()

    async def sleep(self, seconds: float) -> None:
        if self.cancellation:
            raise self.cancellation
        await asyncio.sleep(seconds)

    async def settle(self, work: Awaitable[T], limit: TimeLimit | None) -> asyncio.Future[T]:
        """Wait until ``work`` is done, or its limit says to stop it."""
        task = asyncio.ensure_future(work)
        if limit is None:
            while not task.done():
                if not await self._wait([task]):
                    task.cancel()
            return task
        stop = asyncio.wrap_future(limit.stopped)
        while not task.done():
            if limit.stopped.done() or (left := limit.time_left()) <= 0:
                task.cancel()
                raise Stopped
            await self._wait([task, stop], left)
        return task

    async def wait_out(self, future: asyncio.Future[T]) -> T:
        """The future's result, whatever cancellation comes meanwhile."""
        while not future.done():
            await self._wait([future])
        return future.result()

    async def _wait(self, futures: list[asyncio.Future[Any]], timeout: float | None = None) -> bool:
        try:
            await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError as cancellation:
            self.cancellation = cancellation
            return False
        return True


def run_blocking(logic: Logic[T]) -> T:
    try:
        logic(BlockingCaller()).send(None)
    except StopIteration as done:
        return cast(T, done.value)
    raise AssertionError("The logic awaited something other than its caller")


async def run_on_loop(store: object, logic: Logic[T]) -> T:
    """Run the logic on this loop. A cancellation is raised once it has ended."""
    return await _run(LoopCaller(store), logic)


async def run_to_its_end(store: object, logic: Logic[T]) -> T:
    """As ``run_on_loop``, but a cancelled caller leaves at once, and the logic goes on."""
    if thread_waiting_for_loop() or transactions_around_loop():
        # The logic uses that thread or transaction, which would end with the caller.
        return await run_on_loop(store, logic)
    caller = LoopCaller(store)
    try:
        return await asyncio.shield(detach(_run(caller, logic)))
    finally:
        caller.has_left = True


def detach(work: Coroutine[Any, Any, T], **options: Any) -> asyncio.Task[T]:
    """Start a task that needs nobody to wait for it."""
    task = asyncio.create_task(work, **options)
    _detached.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _detached.discard(task)
    if not task.cancelled():
        task.exception()  # Or asyncio would log it, with a message that may quote a user.


async def _run(caller: LoopCaller, logic: Logic[T]) -> T:
    try:
        return await logic(caller)
    finally:
        if caller.cancellation:
            raise caller.cancellation

"""The one way to wait, so that logic is written once, as plain sync code.

An async caller runs that code in a greenlet, with ``run_on_loop``. Wherever the code waits through
this module, the greenlet yields to the event loop. In a thread, the same calls block.

Code in a greenlet must not block in any other way: no ORM call, and no ``threading.Lock`` that is
held across a wait. ``offload.in_thread`` and ``Mutex`` are for those.
"""

import asyncio
import os
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

import greenlet
from greenlet import getcurrent

from chat_state.internals import running_loop

P = ParamSpec("P")
T = TypeVar("T")
AnyFuture = Future[T] | asyncio.Future[T]

# The most idle greenlets to keep: two for each turn that a process runs by default.
_MOST_IDLE = 2000


class Caller:
    """What has happened to the coroutine on whose behalf a greenlet runs."""

    cancellation: asyncio.CancelledError | None = None
    """A cancellation that has arrived, and is put off until the function has returned."""
    has_left = False
    """Whether the coroutine has stopped waiting for the function."""
    transactions: list[Any] | None = None
    """What ``transactions_around_loop`` has found, which is slow to find."""


_NO_COROUTINE = Caller()


class _Worker(greenlet.greenlet):
    """A greenlet that runs sync code. It is reused: a new one costs more than most store calls."""

    caller: Caller
    work: Callable[[], object] | None
    result: Any = None
    raised: BaseException | None = None


class _IdleWorkers(threading.local):
    def __init__(self) -> None:
        self.workers: list[_Worker] = []


_idle = _IdleWorkers()
_setting_flags = threading.RLock()
os.register_at_fork(
    before=_setting_flags.acquire,
    after_in_parent=_setting_flags.release,
    after_in_child=_setting_flags.release,
)
# A loop keeps only weak references to its tasks.
_detached: set[asyncio.Task[Any]] = set()


def in_greenlet() -> bool:
    """Whether this code runs on an event loop, and so must not block."""
    return type(getcurrent()) is _Worker


def caller() -> Caller:
    return getattr(getcurrent(), "caller", _NO_COROUTINE)


# From a coroutine


def run_on_loop(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
    """Call ``fn`` in a greenlet. A cancellation is raised once it has returned."""
    return run_with_caller(Caller(), partial(fn, *args, **kwargs))


def new_task(work: Coroutine[Any, Any, T], context: Context | None = None) -> asyncio.Task[T]:
    """Start a task, bypassing the loop's task factory.

    An eager factory would start the task inside this greenlet.
    """
    return asyncio.Task(work, loop=asyncio.get_running_loop(), context=context)


def detach(work: Coroutine[Any, Any, T], context: Context | None = None) -> asyncio.Task[T]:
    """Start a task that needs nobody to wait for it."""
    task = new_task(work, context)
    _detached.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _detached.discard(task)
    if not task.cancelled():
        task.exception()  # Or asyncio would log it, with a message that may quote a user.


async def run_with_caller(state: Caller, work: Callable[[], T]) -> T:
    """Run ``work`` as ``run_on_loop`` does, with a ``Caller`` that the calling code supplies."""
    idle = _idle.workers
    worker = idle.pop() if idle else _Worker(_serve)
    worker.parent = parent = getcurrent()
    worker.gr_context, worker.caller, worker.work = parent.gr_context, state, work
    awaitable = worker.switch()
    outcome: tuple[Any, BaseException | None]
    while awaitable is not None:
        try:
            outcome = await awaitable, None
        except GeneratorExit:
            with suppress(greenlet.error):  # The garbage collector may be in another thread.
                worker.throw(GeneratorExit)
            raise
        except BaseException as error:
            outcome = None, error
        worker.parent = getcurrent()
        awaitable = worker.switch(outcome)
        del outcome
    try:
        if state.cancellation:
            raise state.cancellation
        if worker.raised is not None:
            raise worker.raised
        return worker.result  # type: ignore[no-any-return]
    finally:
        worker.gr_context = worker.work = worker.result = worker.raised = None
        worker.caller = _NO_COROUTINE
        if len(idle) < _MOST_IDLE:
            idle.append(worker)


def _serve() -> None:
    """A worker greenlet's main loop: run its work, store the outcome, and switch back.

    No frame may refer to its own greenlet while that is suspended, or it is never collected.
    """
    current: Any = getcurrent
    while True:
        try:
            current().result = current().work()
        except BaseException as error:
            current().raised = error
        current().parent.switch(None)


# In a greenlet


def await_(awaitable: Awaitable[T]) -> T:
    """Have the greenlet's coroutine await ``awaitable``, which a cancellation can reach."""
    try:
        result, error = getcurrent().parent.switch(awaitable)  # type: ignore[union-attr]
    except greenlet.GreenletExit:
        raise GeneratorExit from None
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


class GreenletEvent:
    """An event that one greenlet waits for, through any cancellation. Set it on the same loop."""

    __slots__ = ("_future", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._future: asyncio.Future[None] | None = None

    def set(self, *ignored: object) -> None:
        self.is_set = True
        if self._future and not self._future.done():
            self._future.set_result(None)

    def wait(self) -> None:
        while not self.is_set:
            self._future = asyncio.Future()
            try:
                await_(self._future)
            except asyncio.CancelledError as cancellation:
                caller().cancellation = cancellation


# In a greenlet or a thread


class Flag:
    """A one-time event. It works as a future with no result, and is far cheaper to make."""

    __slots__ = ("_callbacks",)

    def __init__(self) -> None:
        self._callbacks: tuple[Callable[[Any], object], ...] | None = ()

    def done(self) -> bool:
        return self._callbacks is None

    def set(self) -> None:
        with _setting_flags:
            callbacks, self._callbacks = self._callbacks, None
        for callback in callbacks or ():
            callback(self)

    def forget_callbacks(self) -> None:
        with _setting_flags:
            self._callbacks = self._callbacks and ()

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        with _setting_flags:
            if self._callbacks is not None:
                self._callbacks += (callback,)
                return
        callback(self)


def wait(*futures: AnyFuture[Any] | Flag, timeout: float | None = None) -> None:
    """Wait until one of the futures is done, or the timeout has passed.

    Only a greenlet can wait for an asyncio future.
    """
    if not in_greenlet():
        done = SimpleQueue[object]()
        for future in futures:
            future.add_done_callback(done.put)
        with suppress(Empty):
            done.get(timeout=timeout)
        return
    loop, wakeup = asyncio.get_running_loop(), GreenletEvent()
    wake, context = wakeup.set, Context()  # Or asyncio would copy ours for each callback.
    for future in futures:
        if isinstance(future, asyncio.Future):
            future.add_done_callback(wake, context=context)
        else:
            future.add_done_callback(partial(_set_on, loop, wakeup))
    timer = None if timeout is None else loop.call_later(timeout, wake, context=context)
    wakeup.wait()
    if timer:
        timer.cancel()


def _set_on(loop: asyncio.AbstractEventLoop, wakeup: GreenletEvent, future: object) -> None:
    if running_loop() is loop:
        wakeup.set()
    elif not wakeup.is_set:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(wakeup.set)


def result_of(future: AnyFuture[T]) -> T:
    """Wait for the future, and return its result or raise its error."""
    if not future.done():
        wait(future)
    # On some Pythons, ``result()`` mistakes a falsy exception for no exception.
    if (error := future.exception()) is not None:
        raise error
    return future.result()


def sleep(seconds: float) -> None:
    wait(timeout=seconds) if in_greenlet() else time.sleep(seconds)


def sleep_unless_cancelled(seconds: float) -> None:
    """Sleep, but raise if the caller is cancelled. Use it where nothing is left half done."""
    if cancellation := caller().cancellation:
        raise cancellation
    await_(asyncio.sleep(seconds)) if in_greenlet() else time.sleep(seconds)


class Mutex:
    """A lock that may be held across a wait, by threads and greenlets alike."""

    def __init__(self) -> None:
        self._guard, self._is_held = threading.Lock(), False
        self._waiting: list[Flag] = []

    def try_acquire(self) -> bool:
        with self._guard:
            was_held, self._is_held = self._is_held, True
            return not was_held

    def acquire(self) -> None:
        with self._guard:
            if not self._is_held:
                self._is_held = True
                return
            self._waiting.append(ticket := Flag())
        try:
            wait(ticket)
        except BaseException:
            with self._guard:
                if is_waiting := ticket in self._waiting:
                    self._waiting.remove(ticket)
            if not is_waiting:
                self.release()
            raise

    def release(self) -> None:
        with self._guard:
            ticket = self._waiting.pop(0) if self._waiting else None
            self._is_held = ticket is not None
        if ticket:
            ticket.set()

    __enter__ = acquire

    def __exit__(self, *details: object) -> None:
        self.release()

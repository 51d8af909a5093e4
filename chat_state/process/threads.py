"""Bounded pools of threads, which survive ``fork`` and never keep a process from exiting."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic, process_time
from typing import Any, TypeVar
from weakref import WeakSet

from django.db import connections

from chat_state.exceptions import StoreUnavailable
from chat_state.internals import setting
from chat_state.log import logger
from chat_state.process.heartbeat import heartbeat

T = TypeVar("T")

_IDLE_LIFE = 10.0
_LOOK_EVERY, _BUSY_SHARE = 0.025, 0.6
SIZED_POOLS = ("background", "handler", "resume", "store")
"""The keys of the ``CHAT_STATE_THREADS`` setting."""


class _Ownership(threading.local):
    ours = False
    renews = False
    pool: "Pool | None" = None
    was_replaced = False


_thread = _Ownership()
_pools: WeakSet["Pool"] = WeakSet()


def in_own_thread() -> bool:
    """Whether this thread is one of ours, so that no request cycle will close its connections."""
    return _thread.ours


@contextmanager
def adopting_thread() -> Iterator[None]:
    """Treat a worker's thread as one of ours while it runs a task."""
    before, _thread.ours = _thread.ours, True
    try:
        yield
    finally:
        _thread.ours = before


class ConnectionLimit:
    """Limits how many calls hold a store connection at once.

    Renewals are exempt, since their small pools limit them.
    """

    def __init__(self, count: int) -> None:
        # A queue, since a semaphore is written in Python, and costs ten times as much.
        self._count, self._free = count, SimpleQueue[None]()
        for _ in range(count):
            self._free.put(None)

    def acquire(self, timeout: float) -> None:
        try:
            if not _thread.renews:
                self._free.get(timeout=timeout)
        except Empty:
            raise StoreUnavailable(
                f"All {self._count} of our connections to the store stayed busy for {timeout:g} s."
            ) from None

    def release(self) -> None:
        if not _thread.renews:
            self._free.put(None)


class Pool:
    """Like ``ThreadPoolExecutor``, which we cannot use: a process waits for its threads before it
    exits, even for a hung handler, and from then on it takes no call, even to renew a lease.
    """

    def __init__(
        self,
        name: str,
        limit: int,
        *,
        renews: bool = False,
        replace_after: float = 0.1,
        at_once: int | None = None,
    ) -> None:
        """A thread that is in ``wait_outside_pool`` for ``replace_after`` seconds is replaced.

        Past ``at_once`` threads, it adds more only if those that it has are mostly waiting. Calls
        that use the CPU are slower in many threads, which take the GIL from one another.
        """
        self._at_once = at_once
        self._name, self._limit, self._renews = name, limit, renews
        self.replace_after = replace_after
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        # The garbage collector can close a cursor, and so submit a call, while this is held.
        self._mutex, self._threads, self._replaced = threading.RLock(), 0, 0
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._last_look: tuple[float, float, int] | None = None
        """While calls queue past ``at_once``: the time, the CPU time, and how many had ended."""
        self._ended = self.load = 0
        """How many calls are running or queued."""

    @property
    def limit(self) -> int:
        """The project's number of threads for this pool, or else ours."""
        own = setting("CHAT_STATE_THREADS", {}) if self._name in SIZED_POOLS else {}
        return int(own.get(self._name, self._limit))

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """Run ``call`` in an empty context."""
        future: Future[T] = Future()
        with self._mutex:
            if self._at_once is None or self._threads < self._at_once:
                self._add_thread_for(self.load + 1)
            elif self._threads <= self.load and self._last_look is None:
                self._look_again_soon()
            self.load += 1
        self._jobs.put((future, call))
        return future

    def start(self, call: Callable[[], T]) -> Future[T]:
        """As ``submit``, for a call that nobody need wait for. Its error is logged."""
        future = self.submit(call)
        future.add_done_callback(log_error)
        return future

    @contextmanager
    def replacing_this_thread(self) -> Iterator[None]:
        """In this block the thread does not count against the limit."""
        with self._mutex:
            self._replaced, _thread.was_replaced = self._replaced + 1, True
        try:
            with self._mutex:
                self._add_thread_for(self.load)
            yield
        finally:
            with self._mutex:
                self._replaced -= 1

    def _add_thread_for(self, load: int) -> None:
        if self._threads < load and self._threads - self._replaced < self.limit:
            threading.Thread(
                target=self._work, name=f"chat_state-{self._name}", daemon=True
            ).start()
            self._threads += 1

    def _look_again_soon(self) -> None:
        self._last_look = monotonic(), process_time(), self._ended
        heartbeat.after(_LOOK_EVERY, self._grow_if_waiting)

    def _grow_if_waiting(self) -> None:
        with self._mutex:
            assert self._last_look
            (at, cpu, ended), self._last_look = self._last_look, None
            if ended == self._ended or process_time() - cpu < _BUSY_SHARE * (monotonic() - at):
                for _ in range(self._threads):
                    self._add_thread_for(self.load)
            if self._threads < self.load:
                self._look_again_soon()

    def _is_surplus(self) -> bool:
        with self._mutex:
            _thread.was_replaced = False
            is_surplus = self._threads - self._replaced > self.limit
            self._threads -= is_surplus
            return is_surplus

    def _work(self) -> None:
        _thread.ours, _thread.renews, _thread.pool = True, self._renews, self
        while not (_thread.was_replaced and self._is_surplus()):
            try:
                self._run(*self._jobs.get(timeout=_IDLE_LIFE))
            except Empty:
                with self._mutex:
                    if self._threads > self.load:
                        self._threads -= 1
                        break
        connections.close_all()

    def _run(self, future: Future[T], call: Callable[[], T]) -> None:
        try:
            try:
                is_wanted = future.set_running_or_notify_cancel()
                result: Any = is_wanted and Context().run(call)
            finally:
                # Lower the load before the waiter wakes, or its next call would start a thread.
                with self._mutex:
                    self.load, self._ended = self.load - 1, self._ended + 1
        except BaseException as error:
            future.set_exception(error)
        else:
            if is_wanted:
                future.set_result(result)


def wait_outside_pool(lock: threading.Lock, timeout: float) -> bool:
    """Acquire the lock, and say whether that was in time.

    During a long wait this thread's pool may replace it, since the lock's holder may first need a
    thread of that pool.
    """
    timeout = min(timeout, threading.TIMEOUT_MAX)
    if (pool := _thread.pool) is None or timeout <= pool.replace_after:
        return lock.acquire(timeout=timeout)
    if lock.acquire(timeout=pool.replace_after):
        return True
    with pool.replacing_this_thread():
        return lock.acquire(timeout=timeout - pool.replace_after)


class InOrder(Executor):
    """An executor that makes its calls one after another, and holds no thread between them."""

    def __init__(self, start: Callable[[Callable[[], Any]], Future[Any]]) -> None:
        """``start`` has a thread run one call."""
        self._start, self._mutex, self._is_running = start, threading.Lock(), False
        self._waiting: list[Callable[[], None]] = []

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        call = partial(fn, *args, **kwargs)
        with self._mutex:
            if self._is_running:
                future: Future[T] = Future()
                self._waiting.append(partial(settle, future, call))
                return future
            self._is_running = True
        return self._run(call)

    def _run(self, call: Callable[[], T]) -> Future[T]:
        (future := self._start(call)).add_done_callback(self._run_next)
        return future

    def _run_next(self, ended: object) -> None:
        with self._mutex:
            call = self._waiting.pop(0) if self._waiting else None
            self._is_running = call is not None
        if call:
            self._run(call)


def settle(future: Future[T], call: Callable[[], T]) -> None:
    """Give the future the call's result or its error, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            result = call()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


def log_error(future: Future[Any] | asyncio.Future[Any]) -> None:
    if not future.cancelled() and (error := future.exception()) is not None:
        logger.error("Work in the background ended with %s", type(error).__name__, exc_info=error)


def _reset_pools() -> None:
    for pool in _pools:
        pool._reset()


os.register_at_fork(after_in_child=_reset_pools)


def per_process(owner: object, name: str, make: Callable[[], T]) -> T:
    """This process's object of that name for ``owner``, such as one store's pool."""
    key, kept = f"_chat_state {name} {os.getpid()}", vars(owner)
    return kept[key] if key in kept else kept.setdefault(key, make())  # type: ignore[no-any-return]


def store_pool(store: object) -> Pool:
    """The thread pool for one store's calls, so that a store which hangs holds up no other."""
    return per_process(store, "calls", lambda: Pool("store", 12))


# Sync handlers under ``adispatch`` mostly wait for a model, and must not hold up store calls.
handler_pool = Pool("handler", 32, replace_after=2)
# The ``sync_to_async`` calls of async turns, which slow tools must not hold up.
sync_call_pool = Pool("handler", 32, replace_after=2, at_once=4)
# Our event loop's default executor, which also looks up host names.
executor_pool = Pool("handler", 32, replace_after=2)
# For work that its caller bounds: a thread that waits for it, or a turn that it ends.
helper_pool = Pool("helper", 10_000)
# Turns that no caller waits for.
background_pool = Pool("background", 32)
# The conversations that a sync ``resume`` has found.
resume_pool = Pool("resume", 32)

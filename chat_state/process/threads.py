"""Bounded pools of threads, which survive ``fork`` and never keep a process from exiting."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import Context
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakSet

from django.conf import settings
from django.db import close_old_connections, connections

from chat_state.exceptions import StoreUnavailable
from chat_state.process.heartbeat import heartbeat

T = TypeVar("T")
logger = logging.getLogger("chat_state")

# A store call that takes this long is waiting for something other than the processor.
_STUCK_AFTER = 0.05
_IDLE_LIFE = 10.0
SIZED_POOLS = ("background", "handler", "resume", "store")
"""The keys of the ``CHAT_STATE_THREADS`` setting."""


class _Ownership(threading.local):
    ours = False
    renews = False


_thread = _Ownership()
_pools: WeakSet["Pool"] = WeakSet()


def in_own_thread() -> bool:
    """Whether no request cycle will ever close this thread's connections."""
    return _thread.ours


def close_unattended_connections() -> None:
    """After code that may have used the ORM, do in our threads what the end of a request does."""
    if _thread.ours and not any(
        each.in_atomic_block for each in connections.all(initialized_only=True)
    ):
        close_old_connections()


@contextmanager
def adopting_thread() -> Iterator[None]:
    """Treat a worker's thread as one of ours while it runs a task."""
    before, _thread.ours = _thread.ours, True
    try:
        yield
    finally:
        _thread.ours = before


class Slots:
    """Bounds the calls that hold a connection. Renewals pass: their small pools bound them."""

    def __init__(self, count: int) -> None:
        self._count, self._free = count, threading.Semaphore(count)

    @contextmanager
    def take(self, timeout: float) -> Iterator[None]:
        """Hold one for a block."""
        if _thread.renews:
            yield
            return
        if not self._free.acquire(timeout=timeout):
            raise StoreUnavailable(
                f"All {self._count} of our connections to the store stayed busy for {timeout:g} s."
            )
        try:
            yield
        finally:
            self._free.release()


class Pool:
    """Has at most ``limit`` threads. Beyond ``usual`` it adds them only while all are stuck."""

    def __init__(self, name: str, limit: int, *, usual: int = 0, renews: bool = False) -> None:
        self._name, self._limit, self._usual, self._renews = name, limit, usual, renews
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads = 0
        self._busy_since: dict[int, float] = {}

    @property
    def limit(self) -> int:
        """The project's number for this pool, or else ours."""
        own = getattr(settings, "CHAT_STATE_THREADS", {}) if self._name in SIZED_POOLS else {}
        return int(own.get(self._name, self._limit))

    @property
    def load(self) -> int:
        """How many calls are running or queued."""
        return len(self._busy_since) + len(self._queue)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """Run ``call`` in an empty context."""
        future: Future[T] = Future()
        with self._changed:
            self._queue.append((future, call))
            if self.load <= self._threads:
                self._changed.notify()
            elif self._threads < min(self._usual or self.limit, self.limit):
                self._add_thread()
            elif self._threads < self.limit:
                heartbeat.after(_STUCK_AFTER, self._relieve)
        return future

    def start(self, call: Callable[[], T]) -> Future[T]:
        """As ``submit``, for a call that nobody need wait for. Its error is logged."""
        future = self.submit(call)
        future.add_done_callback(_log_error)
        return future

    def _relieve(self) -> None:
        with self._changed:
            if self.load > self._threads and self._threads < self.limit:
                if max(self._busy_since.values(), default=0) < monotonic() - _STUCK_AFTER:
                    self._add_thread()
                heartbeat.after(_STUCK_AFTER, self._relieve)

    def _add_thread(self) -> None:
        threading.Thread(target=self._work, name=f"chat_state-{self._name}", daemon=True).start()
        self._threads += 1

    def _work(self) -> None:
        _thread.ours, _thread.renews = True, self._renews
        while self._run_next():
            pass
        connections.close_all()

    def _run_next(self) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: self._queue, _IDLE_LIFE):
                self._threads -= 1
                return False
            future, call = self._queue.popleft()
            self._busy_since[threading.get_ident()] = monotonic()
        wanted, result, error = future.set_running_or_notify_cancel(), None, None
        try:
            result = Context().run(call) if wanted else None
        except BaseException as raised:
            error = raised
        # Before the waiter wakes, or its next call would find this thread busy and start another.
        with self._changed:
            del self._busy_since[threading.get_ident()]
        if wanted:
            future.set_exception(error) if error else future.set_result(result)
        return True


def _log_error(future: Future[Any]) -> None:
    if error := future.exception():
        logger.error("Work in the background ended with %s", type(error).__name__, exc_info=error)


def _reset_pools() -> None:
    for pool in _pools:
        pool._reset()


os.register_at_fork(after_in_child=_reset_pools)


def one_for(owner: object, name: str, make: Callable[[], T]) -> T:
    """This process's object of that name for ``owner``, such as one store's pool."""
    key, kept = f"_chat_state {name} {os.getpid()}", vars(owner)
    return kept[key] if key in kept else kept.setdefault(key, make())  # type: ignore[no-any-return]


def store_pool(store: object) -> Pool:
    """Each store has its own, so one that hangs holds up no other."""
    # With more than four threads, calls that are answered at once only queue for the GIL.
    return one_for(store, "calls", lambda: Pool("store", 12, usual=4))


# Sync handlers under ``adispatch`` mostly wait for a model, and must not hold up store calls.
handler_pool = Pool("handler", 32)
# For work that its caller bounds: a thread that waits for it, or a turn that it ends.
helper_pool = Pool("helper", 10_000)
# Turns that no caller waits for.
background_pool = Pool("background", 32)
# Most conversations that ``resume`` finds are done in a moment, and need no thread of their own.
resume_pool = Pool("resume", 32, usual=1)

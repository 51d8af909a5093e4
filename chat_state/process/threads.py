"""Bounded pools of threads, which survive ``fork`` and never keep a process from exiting."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import Context
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakSet

from django.conf import settings
from django.db import close_old_connections, connections

from chat_state.exceptions import StoreUnavailable
from chat_state.process.heartbeat import heartbeat

T = TypeVar("T")
Finish = Callable[[Any, BaseException | None], object]
Job = tuple[Callable[[], Any], Finish]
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
        # A queue, since a semaphore is written in Python, and costs ten times as much.
        self._count, self._free = count, SimpleQueue[None]()
        for _ in range(count):
            self._free.put(None)

    def acquire(self, timeout: float) -> None:
        """Hold one, until the same thread calls ``release``."""
        try:
            if not _thread.renews:
                self._free.get(timeout=timeout)
        except Empty:
            raise StoreUnavailable(
                f"All {self._count} of our connections to the store stayed busy for {timeout:g} s."
            ) from None

    def release(self) -> None:
        """Let the next caller have it."""
        if not _thread.renews:
            self._free.put(None)


class Pool:
    """Has at most ``limit`` threads. Beyond ``usual`` it adds them only while all are stuck."""

    def __init__(self, name: str, limit: int, *, usual: int = 0, renews: bool = False) -> None:
        self._name, self._limit, self._usual, self._renews = name, limit, usual, renews
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._mutex = threading.Lock()
        self._queue: deque[Job] = deque()
        self._ahead = 0
        """How many of the first in the queue were let past the others."""
        self._sleepers: list[threading.Lock] = []
        """A held lock for each idle thread. The last to fall asleep is woken first."""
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

    def submit(self, call: Callable[[], T], *, ahead: bool = False) -> Future[T]:
        """Run ``call`` in an empty context. ``ahead``: before all that were not given so."""
        future: Future[T] = Future()

        def finish(result: T, error: BaseException | None) -> None:
            if not future.cancelled():
                future.set_exception(error) if error else future.set_result(result)

        def run() -> object:
            return future.set_running_or_notify_cancel() and Context().run(call)

        self.put(run, finish, ahead=ahead)
        return future

    def put(self, call: Callable[[], Any], finish: Finish, *, ahead: bool = False) -> None:
        """Run ``call``, and give ``finish`` its result or its error, with no future between."""
        with self._mutex:
            self._queue.insert(self._ahead if ahead else len(self._queue), (call, finish))
            self._ahead += ahead
            if self._sleepers:
                self._sleepers.pop().release()
            elif self.load <= self._threads:
                pass  # A thread is on its way to the queue.
            elif self._threads < min(self._usual or self.limit, self.limit):
                self._add_thread()
            elif self._threads < self.limit:
                heartbeat.after(_STUCK_AFTER, self._relieve)

    def start(self, call: Callable[[], T], *, ahead: bool = False) -> Future[T]:
        """As ``submit``, for a call that nobody need wait for. Its error is logged."""
        future = self.submit(call, ahead=ahead)
        future.add_done_callback(_log_error)
        return future

    def _relieve(self) -> None:
        with self._mutex:
            if self.load > self._threads and self._threads < self.limit:
                if max(self._busy_since.values(), default=0) < monotonic() - _STUCK_AFTER:
                    self._add_thread()
                heartbeat.after(_STUCK_AFTER, self._relieve)

    def _add_thread(self) -> None:
        threading.Thread(target=self._work, name=f"chat_state-{self._name}", daemon=True).start()
        self._threads += 1

    def _work(self) -> None:
        _thread.ours, _thread.renews = True, self._renews
        while job := self._next_job():
            self._run(*job)
            del job  # An idle thread must keep nothing alive.
        connections.close_all()

    def _next_job(self) -> Job | None:
        """None once there has been none for a while, which ends the thread."""
        alarm = threading.Lock()
        while True:
            with self._mutex:
                is_tired = alarm in self._sleepers
                if is_tired:
                    self._sleepers.remove(alarm)
                if self._queue:
                    self._busy_since[threading.get_ident()] = monotonic()
                    self._ahead = max(self._ahead - 1, 0)
                    return self._queue.popleft()
                if is_tired:
                    self._threads -= 1
                    return None
                alarm.acquire(blocking=False)
                self._sleepers.append(alarm)
            alarm.acquire(timeout=_IDLE_LIFE)

    def _run(self, call: Callable[[], Any], finish: Finish) -> None:
        result, error = None, None
        try:
            result = call()
        except BaseException as raised:
            error = raised
        # Before the waiter wakes, or its next call would find this thread busy and start another.
        with self._mutex:
            del self._busy_since[threading.get_ident()]
        finish(result, error)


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

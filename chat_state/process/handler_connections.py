"""Gives a handler database connections of its own, in whichever of our threads its code runs."""

import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from django.db import close_old_connections, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from chat_state.internals import send_sync_calls_to
from chat_state.process.forks import ResetOnFork
from chat_state.process.rationing import Rationed, new_connection
from chat_state.process.threads import sync_call_pool
from chat_state.process.transactions import using

T = TypeVar("T")
Connections = list[BaseDatabaseWrapper]


class _Unused(ResetOnFork):
    def _reset(self) -> None:
        self.sets: list[Connections] = []


_unused = _Unused()


def _take() -> Connections:
    try:
        earlier = {each.alias: each for each in _unused.sets.pop()}
    except IndexError:
        earlier = {}
    for each in earlier.values():
        each.close_if_unusable_or_obsolete()
    usable = {a: c for a, c in earlier.items() if c.settings_dict is connections.settings.get(a)}
    return [usable.get(alias) or new_connection(alias) for alias in connections]


def _give_back(own: Connections) -> None:
    """As at the end of a request, so that a connection which one turn broke fails no other."""
    with using(own):
        close_old_connections()
    for each in own:
        if isinstance(each, Rationed) and each.has_session_state:
            each.close()
    if not any(each.in_atomic_block for each in own):
        _unused.sets.append(own)


@contextmanager
def own_connections() -> Iterator[None]:
    """For a user's sync code."""
    own = _take()
    try:
        with using(own):
            yield
    finally:
        _give_back(own)


async def with_own_connections(work: Coroutine[Any, Any, T]) -> T:
    """For an async turn, in a task of its own. Its ``sync_to_async`` calls share a few threads."""
    send_sync_calls_to(calls := _SyncCalls())
    try:
        return await work
    finally:
        calls.end()


class _SyncCalls(Executor):
    """Makes one turn's calls in order, with the same connections, and holds no thread between."""

    def __init__(self) -> None:
        self._mutex, self._waiting = threading.Lock(), deque[Callable[[], None]]()
        self._connections: Connections | None = None

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._add(partial(self._call, future, partial(fn, *args, **kwargs)))
        return future

    def end(self) -> None:
        if self._connections or self._waiting:
            self._add(self._give_back)

    def _add(self, job: Callable[[], None]) -> None:
        with self._mutex:
            self._waiting.append(job)
            if len(self._waiting) == 1:
                sync_call_pool.start(self._run_first)

    def _run_first(self) -> None:
        try:
            self._waiting[0]()
        finally:
            with self._mutex:
                self._waiting.popleft()
                if self._waiting:
                    sync_call_pool.start(self._run_first)

    def _call(self, future: Future[T], call: Callable[[], T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                self._connections = self._connections or _take()
                with using(self._connections):
                    result = call()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

    def _give_back(self) -> None:
        own, self._connections = self._connections, None
        _give_back(own or [])

"""What the caller's database transaction means for us, seen from sync or async code."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from chat_state.internals import opened_by_test_case, running_loop, thread_waiting_for_loop
from chat_state.process.connection_lookup import connections_in_use
from chat_state.process.turn_connections import running_calls, running_turn
from chat_state.process.waiting import caller, in_greenlet

_by_thread: WeakKeyDictionary[threading.Thread, dict[str, BaseDatabaseWrapper]]
_by_thread = WeakKeyDictionary()


@receiver(connection_created)
def _track(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    is_threads = threading.get_ident() not in running_calls and connection.alias in connections
    if is_threads and connections[connection.alias] is connection:
        _by_thread.setdefault(threading.current_thread(), {})[connection.alias] = connection


def in_test_case(connection: BaseDatabaseWrapper) -> bool:
    """Whether the connection is in a transaction that a test case will roll back."""
    return any(opened_by_test_case(connection)[:1])


def callers_connections() -> Sequence[BaseDatabaseWrapper]:
    """The caller's connections, in a thread or on an event loop.

    They include every connection whose transaction this code is in.
    """
    return transactions_around_loop() if running_loop() else connections_in_use()


def open_transactions() -> list[BaseDatabaseWrapper]:
    """The connections that are inside an ``atomic`` block of the caller's own."""
    return [each for each in callers_connections() if not all(opened_by_test_case(each)[-1:])]


def defer_to_commit(work: Callable[[], object]) -> bool:
    """Whether any transaction is open. If so, ``work`` is called once all have committed."""
    if not (waiting := set(open_transactions())):
        return False

    def committed(connection: BaseDatabaseWrapper) -> Callable[[], None]:
        def hook() -> None:
            waiting.discard(connection)
            if not waiting:
                work()

        return hook

    for connection in list(waiting):
        connection.on_commit(committed(connection), robust=True)
    return True


def transactions_around_loop() -> list[BaseDatabaseWrapper]:
    """The transactions that the running coroutine is in: a test case's, or ``async_to_sync``'s.

    Django keeps connections by thread, so a coroutine cannot see these for itself.
    """
    if (found := (state := caller()).transactions) is None:
        found = _find_transactions_around_loop()
        if in_greenlet():
            state.transactions = found
    return found


def _find_transactions_around_loop() -> list[BaseDatabaseWrapper]:
    if (turn := running_turn.get()) and turn.is_only_its_handler_running():
        return []
    for each in [*_by_thread.get(threading.main_thread(), {}).values()]:
        if each.in_atomic_block and in_test_case(each):
            return [*filter(in_test_case, [*_by_thread[threading.main_thread()].values()])]
    if (parent := thread_waiting_for_loop()) is None:
        return []
    call = running_calls.get(parent.ident)
    opened = (call.held or {}) if call else _by_thread.get(parent, {})
    return [each for each in list(opened.values()) if each.in_atomic_block]


@contextmanager
def using(lent: list[BaseDatabaseWrapper]) -> Iterator[None]:
    """Make ``lent`` this thread's connections. No other thread may use them meanwhile."""
    thread, own = threading.current_thread(), connections.all(initialized_only=True)
    known = _by_thread.get(thread, {})
    _by_thread[thread] = known | {each.alias: each for each in lent}
    for connection in lent:
        connection.inc_thread_sharing()
        connections[connection.alias] = connection
    try:
        yield
    finally:
        for connection in lent:
            del connections[connection.alias]
            connection.dec_thread_sharing()
        for connection in own:
            connections[connection.alias] = connection
        _by_thread[thread] = {a: c for a, c in _by_thread[thread].items() if c not in lent} | known

"""The one place that finds out whether a test is running, and what kind."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from functools import cache

from django.core.exceptions import SynchronousOnlyOperation
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from chat_state.internals import database_guard, in_test_run
from chat_state.process.transactions import callers_connections, in_test_case


def in_isolated_test() -> bool:
    """Whether this is a test that rolls its database back, or may not use one at all.

    No thread of ours could see such a test's data, or be sure to end before it.
    """
    if not in_test_run():
        return False
    try:
        check_database_allowed(DEFAULT_DB_ALIAS)
    except (AssertionError, RuntimeError):  # Django's refusal, and pytest-django's.
        return True
    return any(map(in_test_case, callers_connections()))


_tests_contexts: list[Context] = []


@contextmanager
def sharing_context_with_turns() -> Iterator[None]:
    """All turns that start meanwhile, in any thread, see the test's context and so its mocks."""
    _tests_contexts.append(context := copy_context())
    try:
        yield
    finally:
        _tests_contexts.remove(context)


def context_for_turn() -> Context:
    """The context for a turn that is not its caller's own: empty, unless the caller is a test."""
    if shared := _tests_contexts[-1:]:
        return shared[0].copy()
    return copy_context() if in_isolated_test() else Context()


def current_test() -> object:
    """A value that changes when a test that limits the use of databases begins or ends."""
    return database_guard()


def check_database_allowed(alias: str) -> None:
    """Raise what a test that may not use this database raises when it connects."""
    if in_test_run():
        with suppress(SynchronousOnlyOperation):  # It is past the guard, and on an event loop.
            database_guard()(_unconnected(alias))  # type: ignore[operator]


@cache
def _unconnected(alias: str) -> BaseDatabaseWrapper:
    probe = connections.create_connection(alias)
    probe.connect = lambda: None  # type: ignore[method-assign]
    return probe

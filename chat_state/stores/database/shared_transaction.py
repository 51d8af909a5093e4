"""Makes the writes of several greenlets in one transaction, where there is no pipeline."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import Error, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

Work = Callable[[BaseDatabaseWrapper], Any]
Outcome = tuple[Any] | Exception | None
"""A result, an error of ours, or None if the database has refused it and it must go alone."""


def run_all(works: list[Work], connection: BaseDatabaseWrapper) -> list[Outcome]:
    """Call this in a transaction. Each work has a savepoint, so its failure undoes no other."""
    with _waiting_for_no_row(connection):
        return [_run(work, connection) for work in works]


def _run(work: Work, connection: BaseDatabaseWrapper) -> Outcome:
    try:
        with transaction.atomic(connection.alias):
            return (work(connection),)
    except Error as error:
        # SQLite's one lock would keep each of the others waiting as long.
        if connection.needs_rollback or "is locked" in str(error):
            raise
        return None
    except Exception as error:
        return error


@contextmanager
def _waiting_for_no_row(connection: BaseDatabaseWrapper) -> Iterator[None]:
    """MySQL takes this as its least, which is one second."""
    if connection.vendor != "mysql":
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute(
            "SET @chat_state_wait = @@innodb_lock_wait_timeout, innodb_lock_wait_timeout = 0"
        )
        try:
            yield
        finally:
            # Through the driver's cursor, since Django runs nothing in a transaction that failed.
            with connection.wrap_database_errors:
                cursor.cursor.execute("SET innodb_lock_wait_timeout = @chat_state_wait")

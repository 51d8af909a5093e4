"""Makes the writes of several greenlets in one transaction, where there is no pipeline."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import Error, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

Work = Callable[[BaseDatabaseWrapper], Any]
Outcome = tuple[Any] | None
"""A work's result, or None if the work was not done and must be run again alone."""

# MySQL ends the connection for a statement that is too large for it, and with it the transaction.
_MOST_CHARACTERS = 256 * 1024


class _TooLarge(Exception):
    pass


def run_all(works: list[Work], connection: BaseDatabaseWrapper) -> list[Outcome | Exception]:
    """Run each work in a savepoint, so its failure undoes no other. Call this in a transaction."""
    with _without_lock_waits(connection), connection.execute_wrapper(_refuse_if_large):
        return [_run(work, connection) for work in works]


def _run(work: Work, connection: BaseDatabaseWrapper) -> Outcome | Exception:
    try:
        with transaction.atomic(connection.alias):
            return (work(connection),)
    except Error as error:
        # SQLite's one lock would keep each of the others waiting as long.
        if connection.needs_rollback or "is locked" in str(error):
            raise
        return None
    except _TooLarge:
        return None
    except Exception as error:
        return error


def _refuse_if_large(execute: Callable[..., Any], statement: str, params: Any, *rest: Any) -> Any:
    values = params.values() if isinstance(params, dict) else params or ()
    if sum(len(value) for value in values if isinstance(value, str)) > _MOST_CHARACTERS:
        raise _TooLarge
    return execute(statement, params, *rest)


@contextmanager
def _without_lock_waits(connection: BaseDatabaseWrapper) -> Iterator[None]:
    """On MariaDB, make a locked row an error at once. MySQL rounds the wait up to one second."""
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

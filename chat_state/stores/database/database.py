"""Runs one store operation: on which connection, in what transaction, and how often."""

import math
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial, wraps
from time import monotonic
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

from django.db import DEFAULT_DB_ALIAS, Error, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from chat_state.exceptions import StoreUnavailable
from chat_state.fields import escape
from chat_state.internals import running_loop
from chat_state.models import CacheEntry
from chat_state.process.batching import Batcher, may_batch
from chat_state.process.connection_lookup import connection_in_use
from chat_state.process.offload import in_thread
from chat_state.process.testing import check_database_allowed
from chat_state.process.threads import in_own_thread, store_pool
from chat_state.process.transactions import in_test_case
from chat_state.process.waiting import result_of
from chat_state.stores.database import errors, prepared, shared_transaction
from chat_state.stores.database.clock import read_clock
from chat_state.stores.database.deadlines import deadline
from chat_state.stores.database.side_connections import MAX_CONNECTIONS, side_connections
from chat_state.stores.ids import digest

if TYPE_CHECKING:
    from chat_state.stores.database.pipeline import Pipeline

P = ParamSpec("P")
T = TypeVar("T")
Work = Callable[[BaseDatabaseWrapper], T]

# For the few statements whose work grows with the data, such as erasing a long history.
LONG_TIMEOUT = 600.0
# The most calls that share a transaction. Their locks are all held until the last is done.
_MOST_IN_A_TRANSACTION = {"sqlite": 16, "mysql": 4}
_TRANSACTIONS_AT_ONCE = {"sqlite": 1, "mysql": MAX_CONNECTIONS}


class _Underway(threading.local):
    connection: BaseDatabaseWrapper | None = None


class Database:
    def __init__(self, using: str | None, timeout: float, prepare: bool) -> None:
        self._using, self.timeout, self.prepare = using, timeout, prepare
        self._underway, self._timed_out_at = _Underway(), -math.inf
        self._pipeline: Pipeline | None = None

    @property
    def alias(self) -> str:
        """The alias for writes. Reads go there too: a replica could show a lock as free."""
        return self._using or (
            router.db_for_write(CacheEntry) if router.routers else DEFAULT_DB_ALIAS
        )

    @cached_property
    def vendor(self) -> str:
        return connection_in_use(self.alias).vendor

    @cached_property
    def _transactions(self) -> Batcher[Work[Any], shared_transaction.Outcome]:
        most = _TRANSACTIONS_AT_ONCE[self.vendor] * _MOST_IN_A_TRANSACTION[self.vendor]
        return Batcher(self._run_in_transactions, most)

    def load_pipeline(self) -> None:
        """Set up the pipeline.

        It needs psycopg 3 and ``prepare=True``, and does not work on Windows. The first caller
        imports it, and not a later thread: a fork then would lock the child.
        """
        driver: Any = connection_in_use(self.alias).Database  # type: ignore[attr-defined]
        if driver.__name__ != "psycopg" or not self.prepare or sys.platform == "win32":
            return
        from chat_state.stores.database.pipeline import Pipeline  # noqa: PLC0415

        if driver.Pipeline.is_supported():
            self._pipeline = Pipeline(self.alias, self.timeout)

    def execute(self, statement: str, params: Any, *, writes: bool) -> tuple[list[Any], int]:
        """A statement's rows, and how many it has changed."""
        pipeline = self._pipeline if isinstance(params, dict) else None
        if pipeline and (answer := self._send_directly(pipeline, statement, params, writes)):
            return answer
        return self.run(lambda c: prepared.run(c, statement, params, prepare=self.prepare))

    def _send_directly(
        self, pipeline: "Pipeline", statement: str, params: dict[str, Any], writes: bool
    ) -> tuple[list[Any], int] | None:
        """Send a statement by the pipeline.

        None if it needs Django's cursor: in a transaction, or where queries are logged or wrapped.
        """
        if may_batch():
            return pipeline.execute(statement, params, writes)
        if self._underway.connection or running_loop():
            return None
        if not _may_use(own := connection_in_use(self.alias)):
            return pipeline.execute(statement, params, writes)
        if own.in_atomic_block or own.queries_logged or own.execute_wrappers:
            return None
        check_database_allowed(self.alias)
        return pipeline.execute(statement, params, writes, own)

    def run(self, work: Work[T], *, atomic: bool = False, long: bool = False) -> T:
        """Call ``work`` on a connection that commits at once, and again after a lost race."""
        if atomic and not long and self._may_share() and (outcome := self._transactions.call(work)):
            return outcome[0]  # type: ignore[no-any-return]
        return in_thread(self, self._run_unless_silent, monotonic(), work, atomic, long)

    def _may_share(self) -> bool:
        return self.vendor != "postgresql" and self.prepare and may_batch()

    def _run_unless_silent(self, asked_at: float, work: Work[T], atomic: bool, long: bool) -> T:
        """Run ``work``, unless a call timed out while this one was queued for a thread.

        Otherwise queued calls would each wait for their own timeout, one by one.
        """
        if self._timed_out_at > asked_at:
            raise StoreUnavailable(f"The database {self.alias!r} is unavailable: it is silent.")
        started_at = monotonic()
        try:
            return self._run_alone(work, atomic, long)
        except StoreUnavailable:
            if monotonic() - started_at >= self.timeout:
                self._timed_out_at = monotonic()
            raise

    def _run_alone(self, work: Work[T], atomic: bool, long: bool = False) -> T:
        if connection := self._underway.connection:
            return work(connection)
        connection, timeout = connection_in_use(self.alias), LONG_TIMEOUT if long else self.timeout
        if _may_use(connection):
            return self._retry(connection, work, atomic, timeout)
        with side_connections.borrow(self.alias, self.timeout) as side:
            return self._retry(side, work, atomic, timeout)

    def _run_in_transactions(
        self, works: list[Work[Any]]
    ) -> list[shared_transaction.Outcome | Exception]:
        """Run a batch in shared transactions.

        MySQL's go side by side, as its server may be far away.
        """
        size = math.ceil(len(works) / _TRANSACTIONS_AT_ONCE[self.vendor])
        groups = [works[at : at + size] for at in range(0, len(works), size)]
        jobs = [store_pool(self).submit(partial(self._run_in_one, group)) for group in groups]
        outcomes = [outcome for job in jobs for outcome in result_of(job)]
        if all(isinstance(outcome, StoreUnavailable) for outcome in outcomes):
            raise cast(StoreUnavailable, outcomes[0])
        return outcomes

    def _run_in_one(self, works: list[Work[Any]]) -> list[shared_transaction.Outcome | Exception]:
        try:
            return self._run_alone(partial(shared_transaction.run_all, works), atomic=True)
        except StoreUnavailable as error:
            return [StoreUnavailable(*error.args) for _ in works]
        except Error:  # The commit was refused, and nobody knows for whose write.
            return [None] * len(works)

    def now(self) -> float:
        return self.run(lambda connection: read_clock(connection.alias))

    def run_together(self, work: Work[T]) -> T:
        """Run ``work`` in one transaction, which the operations that it calls become part of."""

        def enclose(connection: BaseDatabaseWrapper) -> T:
            outer, self._underway.connection = self._underway.connection, connection
            try:
                return work(connection)
            finally:
                self._underway.connection = outer

        return in_thread(self, self._run_alone, enclose, atomic=True)

    def _retry(
        self,
        connection: BaseDatabaseWrapper,
        work: Work[T],
        atomic: bool,
        timeout: float,
    ) -> T:
        tries = 0
        while True:
            try:
                with deadline(connection, timeout):
                    if not (atomic or connection.in_atomic_block):
                        return work(connection)
                    # In the caller's transaction this is a savepoint, so our errors leave it whole.
                    with transaction.atomic(connection.alias):
                        return work(connection)
            except Error as error:
                tries += 1
                if tries < errors.tries_worth(error):
                    time.sleep(random.uniform(0, 0.001 * (tries - 1)))
                    continue
                if (outage := errors.unavailable(error, self.alias)) is None:
                    raise
                if not connection.in_atomic_block:
                    with suppress(Error):
                        connection.close()
                raise outage from error


def _may_use(connection: BaseDatabaseWrapper) -> bool:
    """Whether to use the caller's own connection, and not a side connection.

    A write must commit at once, unless a second connection would deadlock or leak rows.
    """
    connected = connection.connection is not None
    if connection.autocommit if connected else connection.settings_dict["AUTOCOMMIT"]:
        return not in_own_thread()
    return connection.vendor == "sqlite" or in_test_case(connection)


class Table:
    """The base for one group of operations, such as locks or values, under one key prefix."""

    def __init__(self, database: Database, prefix: str) -> None:
        self.database, self.prefix = database, prefix
        self.escaped_prefix = escape(prefix)
        self.vendor = database.vendor

    def id_of(self, *parts: str) -> str:
        return digest(self.prefix, *parts)

    def execute(
        self, connection: BaseDatabaseWrapper, statement: str, params: Any
    ) -> tuple[list[Any], int]:
        return prepared.run(connection, statement, params, prepare=self.database.prepare)

    def select(self, statement: str, params: Any) -> list[Any]:
        return self.database.execute(statement, params, writes=False)[0]

    def modify(self, statement: str, params: Any) -> bool:
        """Whether a statement of our own has changed or returned a row."""
        return bool(self.database.execute(statement, params, writes=True)[1])

    def scalar(self, statement: str, params: Any, *, writes: bool = False) -> Any:
        """The first value that a statement returns, or None."""
        rows = self.database.execute(statement, params, writes=writes)[0]
        return rows[0][0] if rows else None


TableT = TypeVar("TableT", bound=Table)


def _operation(
    method: Callable[Concatenate[TableT, str, P], T], *, atomic: bool
) -> Callable[Concatenate[TableT, P], T]:
    @wraps(method)
    def run(self: TableT, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.database.run(lambda c: method(self, c.alias, *args, **kwargs), atomic=atomic)

    return run


def autocommit(
    method: Callable[Concatenate[TableT, str, P], T],
) -> Callable[Concatenate[TableT, P], T]:
    """Pass the method a connection's alias. It may be started again, so it writes once at most."""
    return _operation(method, atomic=False)


def atomic(method: Callable[Concatenate[TableT, str, P], T]) -> Callable[Concatenate[TableT, P], T]:
    """Like ``autocommit``, in a transaction.

    Write first: SQLite cannot turn a reader into a writer.
    """
    return _operation(method, atomic=True)

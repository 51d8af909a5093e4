"""Records as rows of the models."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar, cast

from django.db import (
    Error,
    IntegrityError,
    InterfaceError,
    OperationalError,
    connections,
    transaction,
)
from django.db.backends.base.base import BaseDatabaseWrapper

from chat_state.stores.backend import (
    Add,
    Applied,
    Backend,
    Delete,
    Guard,
    Has,
    Lacks,
    Patch,
    Query,
    Refused,
    Rows,
    TransactionLost,
    Write,
)
from chat_state.stores.database import reads, writes
from chat_state.stores.database.database import Table
from chat_state.stores.database.deadlines import deadline
from chat_state.stores.database.queries import in_pages
from chat_state.stores.database.side_connections import side_connections
from chat_state.stores.database.sql import model_of, table
from chat_state.stores.database.writes import SingleStatement, WholeWrite
from chat_state.stores.kinds import HEAD
from chat_state.stores.schema import Index, Kind

T = TypeVar("T")
Params = dict[str, Any]

# Enough for any one event. Each further shape would be one more statement for the server to keep.
_MOST_IN_A_STATEMENT = 8


class SqlBackend(Table, Backend):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.using = self.database.alias
        self._statements: dict[Hashable, Any] = {}
        self._is_postgres = self.vendor == "postgresql"

    def read(self, queries: Iterable[Query], *, to_write: bool = False) -> Rows:
        read, params = self._spell_read([*queries])
        if not (to_write and self.vendor == "sqlite"):
            return read.rows(self.select(read.text, params))
        return read.rows(self.database.run(partial(self._read_as_writer, read.text, params)))

    def write(self, guards: Sequence[Guard], changes: Iterable[Write]) -> Applied | Refused:
        changes = [*changes]
        if not self._is_postgres or len(changes) > _MOST_IN_A_STATEMENT:
            return self.database.run(partial(self._one_by_one, guards, changes), atomic=True)
        text, params = self._spell_write(guards, changes)
        del changes  # Many callers that keep their rows while they wait take a tenth more CPU.
        [[row]] = self.database.execute(text, params, writes=True)[0]
        return Applied(row[1:]) if row[0] == writes.ALL_HELD else Refused(guards[row[0]])

    def ids(self, kind: Kind[Any]) -> Iterator[list[str]]:
        rows = model_of(kind).objects.filter(prefix=self.prefix)
        for page in in_pages(self.database, rows.values_list("pk", kind.column("id"))):
            yield [id_ for _, id_ in page]

    def groups(self, index: Index) -> Iterator[str]:
        [column], group = (index.kind.column(name) for name in index.by), ""
        following = f"SELECT min({column}) FROM {table(index.kind)} WHERE {column} > %(after)s"
        while group := self.scalar(following, {"after": group}):
            yield group

    def reconnect(self) -> None:
        side_connections.close_idle(self.database.alias)

    def contended(self, record: Has, try_again: Callable[[], T]) -> T:
        def with_its_row_locked(connection: BaseDatabaseWrapper) -> T:
            self._run(connection, SingleStatement.guard, record)
            return try_again()

        return self.database.run_together(with_its_row_locked)

    @contextmanager
    def users_transaction(self) -> Iterator[Callable[[Has, Add], Applied | Refused]]:
        using = self.database.alias
        connection = connections[using]
        is_outermost, driver = not connection.in_atomic_block, None
        try:
            with deadline(connection, self.database.timeout):
                connection.ensure_connection()
            driver = connection.connection
            with transaction.atomic(using):
                self._become_writer(connection)
                yield partial(self._add_without_locks, connection)
        except (OperationalError, InterfaceError) as error:
            is_lost = driver is None or _is_broken(connection, driver)
            if is_outermost and (is_lost or "database is locked" in str(error)):
                with suppress(Error):
                    connection.close()
                raise TransactionLost(f"The database {using!r} is unavailable: {error}") from error
            raise

    def _spell_read(self, queries: list[Query]) -> tuple[reads.Read, Params]:
        key = tuple([reads.shape(query, self._is_postgres) for query in queries])
        if (read := self._statements.get(key)) is None:
            read = self._statements[key] = reads.Read(self.vendor, self.escaped_prefix, queries)
        return read, read.params(queries)

    def _spell_write(self, guards: Sequence[Guard], changes: list[Write]) -> tuple[str, Params]:
        operations = [*guards, *changes]
        key = WholeWrite, *[writes.shape(each, True) for each in operations]
        if (whole := self._statements.get(key)) is None:
            whole = self._statements[key] = WholeWrite(self.escaped_prefix, guards, changes)
        return whole.text, whole.params(operations)

    def _read_as_writer(self, text: str, params: Params, connection: BaseDatabaseWrapper) -> Any:
        self._become_writer(connection)
        return self.execute(connection, text, params)[0]

    def _add_without_locks(
        self, connection: BaseDatabaseWrapper, guard: Has, add: Add
    ) -> Applied | Refused:
        """Add a record in a user's transaction, which may stay open and must not hold up renewals.

        The new row's key stands in for a lock. It is taken before the guard is checked, so a rival
        that adds the same record waits for this transaction, and is refused if that commits.
        """
        try:
            # To check the foreign key, MariaDB would lock the parent's row after all.
            with connection.constraint_checks_disabled():
                self._run(connection, SingleStatement.store, add)
        except IntegrityError:
            return Refused(Lacks(add.kind, add.row["id"]))
        return (
            Applied([1])
            if self._run(connection, SingleStatement.check, guard)[0]
            else Refused(guard)
        )

    def _become_writer(self, connection: BaseDatabaseWrapper) -> None:
        """On SQLite, take the write lock first: a transaction that has read cannot wait for it."""
        if self.vendor == "sqlite" and connection.in_atomic_block:
            self._run(connection, SingleStatement.guard, Has(HEAD, ""))

    # A write as a transaction of several statements

    def _one_by_one(
        self, guards: Sequence[Guard], changes: Sequence[Write], connection: BaseDatabaseWrapper
    ) -> Applied | Refused:
        if _patches_its_guard(guards, changes):  # One statement can do both.
            patch = cast(Patch, changes[0])._replace(where=cast(Has, guards[0]).where)
            if not self._make(connection, patch):
                return Refused(guards[0])
            return Applied([1, *(self._make(connection, write) for write in changes[1:])])
        for guard in guards:
            is_found = bool(self._run(connection, SingleStatement.guard, guard)[1])
            if is_found != isinstance(guard, Has):
                return Refused(guard)
        return Applied([self._make(connection, write) for write in changes])

    def _make(self, connection: BaseDatabaseWrapper, write: Write) -> int:
        if isinstance(write, Delete):
            return self._delete(connection, write)
        count = self._run(connection, SingleStatement.store, write)[1]
        if isinstance(write, Add) and write.cap:
            [[newest]] = self._run(connection, SingleStatement.newest, write)[0]
            if newest >= write.cap:
                numbered = write.row | {write.kind.capped_index.order: newest}
                self._run(connection, SingleStatement.evict, write._replace(row=numbered))
        return count if hasattr(write, "ids") else 1

    def _delete(self, connection: BaseDatabaseWrapper, delete: Delete) -> int:
        if not delete.ids:
            return 0
        if delete.kind.children:
            # Or a child could be added meanwhile.
            self._run(connection, SingleStatement.hold, delete)
            ids = delete.ids
            if delete.where:
                ids = [id_ for (id_,) in self._run(connection, SingleStatement.matching, delete)[0]]
            for child in delete.kind.children if ids else ():
                self._run(connection, SingleStatement.delete_children, Delete(child, ids))
        return self._run(connection, SingleStatement.delete, delete)[1]

    def _run(
        self, connection: BaseDatabaseWrapper, spell: writes.Spell, operation: Guard | Write
    ) -> tuple[list[Any], int]:
        if (step := self._statements.get(key := (spell, writes.shape(operation, False)))) is None:
            step = self._statements[key] = SingleStatement(
                self.vendor, self.escaped_prefix, spell, operation
            )
        return self.execute(connection, step.text, step.params([operation]))


def _patches_its_guard(guards: Sequence[Guard], changes: Sequence[Write]) -> bool:
    match guards, changes:
        case [Has(kind, id_, where)], [Patch(where=()) as patch, *_]:
            is_small = not any(name in kind.content for name, *_ in where)
            return is_small and patch.kind is kind and [*patch.ids] == [id_]
    return False


def _is_broken(connection: BaseDatabaseWrapper, driver: Any) -> bool:
    """Whether the driver's connection is lost.

    Django closes one on which it could not roll back. A sound one may have been lent on.
    """
    is_closed = getattr(driver, "closed", False) or not getattr(driver, "open", True)
    return bool(is_closed) or (connection.connection is driver and not connection.is_usable())

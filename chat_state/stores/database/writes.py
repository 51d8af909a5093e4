"""Builds the SQL for guards and writes: one statement for all on PostgreSQL, or one for each."""

from collections.abc import Callable, Sequence
from typing import Any

from django.db import models

from chat_state.stores.backend import Add, Delete, Guard, Has, Lacks, Patch, Put, Write
from chat_state.stores.database.queries import by_an_index
from chat_state.stores.database.sql import Statement, list_shape, model_of, table, where_shape
from chat_state.stores.kinds import OUTBOX_ITEM
from chat_state.stores.schema import Index, Kind

ALL_HELD = -1
_IF_HELD = f"(SELECT refused FROM guards) = {ALL_HELD}"
_POSTGRES_TYPES = {
    models.BooleanField: "boolean",
    models.IntegerField: "int8",
    models.FloatField: "float8",
}


def shape(operation: Any, in_json: bool) -> tuple[Any, ...]:
    """A cache key, equal for guards or writes that can use the same statement."""
    form = type(operation)
    if form is Has:
        return form, operation[0], where_shape(operation[2], in_json)
    if form is Lacks:
        return form, operation[0]
    if form is Add:
        kind, row, times, cap = operation
        return form, kind, not cap, *row, None, *times
    if form is Put:
        kind, row, times, keeps, adds = operation
        return form, kind, *row, None, *times, None, *keeps, None, *adds
    if form is Delete:
        kind, ids, where = operation
        return form, kind, list_shape(ids, in_json), where and where_shape(where, in_json)
    kind, ids, row, times, keeps, where, skips_locked = operation
    which = list_shape(ids, in_json), where and where_shape(where, in_json), skips_locked
    return form, kind, which, *row, None, *times, None, *keeps


class _Writing(Statement):
    """The SQL that ``WholeWrite`` and ``SingleStatement`` share."""

    def _values(self, write: Add | Put | Patch) -> tuple[dict[str, str], str]:
        """The SQL for each field's new value, and the FROM clause that those need."""
        kind, source = write.kind, ""
        names = {name: at for at, name in enumerate(write.row) if name not in write.times}
        if self.in_json and names:
            source = f"FROM (SELECT {self.json('row')} AS fields OFFSET 0) AS new"
            values = {n: f"(fields ->> {at})::{_postgres_type(kind, n)}" for n, at in names.items()}
        else:
            values = self.row_params(names)
        values |= {name: self.from_now("times", name) for name in write.times}
        return values, source

    def _assigned(self, write: Put | Patch, values: dict[str, str]) -> dict[str, str]:
        """The SQL for each column's new value, for a row that exists."""
        assigned = {}
        for name in (each for each in values if each != "id"):
            column = self.column(write.kind, name)
            old = f"{table(write.kind)}.{column}"
            old = f"nullif({old}, '')" if write.kind.blank[name] == "" else old
            is_kept = name in write.keeps
            assigned[column] = f"coalesce({old}, {values[name]})" if is_kept else values[name]
            if isinstance(write, Put) and name in write.adds:
                assigned[column] = f"{old} + {values[name]}"
        return assigned

    def _insert(self, write: Add | Put, condition: str) -> str:
        kind, (values, source), is_mysql = write.kind, self._values(write), self.vendor == "mysql"
        for index in (each for each in kind.indexes.values() if each.is_numbered):
            if kind.columns.get(index.order) == "id":
                del values[index.order]  # The database numbers all rows.
            elif isinstance(write, Add):
                values[index.order] = f"({self._newest(index)}) + 1"
        row = values | ({} if kind.parent else {"prefix": "%(prefix)s"})
        columns = ", ".join(self.column(kind, name) for name in row)
        select = f"SELECT {', '.join(row.values())} {source or 'FROM DUAL' * is_mysql}"
        insert = f"INSERT INTO {table(kind)} ({columns}) {select} WHERE {condition}"
        if isinstance(write, Add):
            return insert
        given = "VALUES({})" if is_mysql else "excluded.{}"
        again = {name: given.format(self.column(kind, name)) for name in values}
        on_conflict = "ON DUPLICATE KEY UPDATE" if is_mysql else "ON CONFLICT (id) DO UPDATE SET"
        return f"{insert} {on_conflict} {_listed(self._assigned(write, again))}"

    def _newest(self, index: Index) -> str:
        """SQL for the group's highest number.

        A rival that takes the same next one trips a unique index, and is run again.
        """
        last = (
            f"SELECT max({index.order}) AS n FROM {table(index.kind)} WHERE {self._in_group(index)}"
        )
        return f"SELECT {self._number_in(index)} FROM ({last}) AS newest"

    def _number_in(self, index: Index) -> str:
        return "coalesce(n, -1)"

    def _evict(self, index: Index, newest: str) -> str:
        too_old = f"{index.order} <= {newest} - {self.param('cap')}"
        return f"DELETE FROM {table(index.kind)} WHERE {self._in_group(index)} AND {too_old}"

    def _in_group(self, index: Index) -> str:
        return " AND ".join(f"{name} = {self.param('row', name)}" for name in index.by)

    def _update(self, patch: Patch, condition: str) -> str:
        name, these = table(patch.kind), self.these(patch.kind)
        values, source = self._values(patch)
        assigned = self._assigned(patch, values)
        if patch.skips_locked and self.vendor == "mysql":
            # The update would wait if the subquery were merged into it, which the limit prevents,
            # or if it scanned the table, as MariaDB likes to do with a small one.
            rows, limit = f"{name} FORCE INDEX (PRIMARY)", list_shape(patch.ids, in_json=False)
            free = f"SELECT id AS free_id FROM {rows} WHERE {these} LIMIT {limit}"
            joined = f"({free} FOR UPDATE SKIP LOCKED) AS free STRAIGHT_JOIN {rows} ON id = free_id"
            return f"UPDATE {joined} SET {_listed(assigned)}"
        if patch.skips_locked and self.vendor == "postgresql":
            free = f"SELECT id FROM {name} WHERE {these} FOR NO KEY UPDATE SKIP LOCKED"
            these = f"id = ANY(ARRAY({free}))"
        # A subquery, so that the names in the conditions are the table's alone.
        selected = f"({', '.join(assigned)}) = (SELECT {', '.join(assigned.values())} {source})"
        new = selected if source else _listed(assigned)
        return f"UPDATE {name} SET {new} WHERE {these} AND {condition}"

    def _guarded(self, guard: Guard) -> str:
        return f"{self.column(guard.kind, 'id')} = {self.param('id')}{self.filter(guard.kind)}"


class WholeWrite(_Writing):
    """All guards and writes as one PostgreSQL statement.

    It returns the number of the guard that refused, and each write's count. What a ``Lacks`` or a
    parent's deletion cannot lock, a rival may add unseen. That trips a key, and the statement is
    run again.
    """

    def __init__(self, prefix: str, guards: Sequence[Guard], writes: Sequence[Write]) -> None:
        super().__init__("postgresql", prefix, [*guards, *writes], in_json=True)
        cases, parts, counts = [], [], []
        for self.at, guard in enumerate(guards):
            found = f"SELECT FROM {table(guard.kind)} WHERE {self._guarded(guard)}"
            is_missing = f"NOT EXISTS ({found} FOR NO KEY UPDATE)"
            cases.append(
                f"WHEN {is_missing if type(guard) is Has else f'EXISTS ({found})'} THEN {self.at}"
            )
        for self.at, write in enumerate(writes, len(guards)):
            own, *others = self._spell(write, name := f"write{self.at}")
            parts.append(f"{name} AS ({own})")
            parts += (f"{name}_{number} AS ({other})" for number, other in enumerate(others))
            counts.append(f"(SELECT count(*) FROM {name})" if hasattr(write, "ids") else "1")
        refused = f"CASE {' '.join(cases)} ELSE {ALL_HELD} END" if cases else ALL_HELD
        outcome = f"SELECT json_build_array({', '.join(['refused', *counts])}) FROM guards"
        self.set_text(outcome, [f"guards AS MATERIALIZED (SELECT {refused} AS refused)", *parts])

    def _number_in(self, index: Index) -> str:
        """SQL that locks the group's newest record and gives its number.

        The number is NULL if rivals deleted that record since the statement began, which is then
        run again. They may have taken the next number and deleted that too, which no unique index
        would show.
        """
        newest = f"{table(index.kind)} WHERE {self._in_group(index)} AND {index.order} = n"
        return f"CASE WHEN n IS NULL THEN -1 ELSE (SELECT n FROM {newest} FOR NO KEY UPDATE) END"

    def _spell(self, write: Write, name: str) -> list[str]:
        kind = write.kind
        if isinstance(write, Patch):
            return [f"{self._update(write, _IF_HELD)} RETURNING 1"]
        if isinstance(write, Delete):
            own = f"DELETE FROM {table(kind)} WHERE {self.these(kind)} AND {_IF_HELD} RETURNING id"
            deleted = f"= ANY(ARRAY(SELECT id FROM {name}))"
            return [
                own,
                *(f"DELETE FROM {table(k)} WHERE {_parent(k)} {deleted}" for k in kind.children),
            ]
        insert = self._insert(write, _IF_HELD)
        if isinstance(write, Add) and write.cap:
            index = kind.capped_index
            evict = self._evict(index, f"(SELECT {index.order} FROM {name})")
            return [f"{insert} RETURNING {index.order}", evict]
        return [insert]


class SingleStatement(_Writing):
    """One statement of a transaction. ``spell`` is one of its public methods."""

    def __init__(self, vendor: str, prefix: str, spell: "Spell", operation: Guard | Write) -> None:
        super().__init__(vendor, prefix, [operation], in_json=False)
        self.set_text(spell(self, operation))

    def guard(self, guard: Guard) -> str:
        """Test a guard with a no-op update, which locks as FOR UPDATE would, and on SQLite too."""
        return f"{_holding(guard.kind)} WHERE {self._guarded(guard)}"

    def check(self, guard: Guard) -> str:
        return f"SELECT 1 FROM {table(guard.kind)} WHERE {self._guarded(guard)}"

    def store(self, write: Add | Put | Patch) -> str:
        return (
            self._update(write, "true") if isinstance(write, Patch) else self._insert(write, "true")
        )

    def newest(self, add: Add) -> str:
        return self._newest(add.kind.capped_index)

    def evict(self, add: Add) -> str:
        """Delete the records beyond the cap. ``add.row`` must hold the number that it was given."""
        index = add.kind.capped_index
        return self._by_index(self._evict(index, self.param("row", index.order)))

    def hold(self, delete: Delete) -> str:
        return f"{_holding(delete.kind)} WHERE {self.these(delete.kind)}"

    def matching(self, delete: Delete) -> str:
        return f"SELECT id FROM {table(delete.kind)} WHERE {self.these(delete.kind)}"

    def delete_children(self, delete: Delete) -> str:
        """Delete child records. The ``ids`` are those of their parents."""
        these = self.among(_parent(delete.kind), "ids")
        return self._by_index(f"DELETE FROM {table(delete.kind)} WHERE {these}")

    def delete(self, delete: Delete) -> str:
        return self._by_index(f"DELETE FROM {table(delete.kind)} WHERE {self.these(delete.kind)}")

    def _by_index(self, delete: str) -> str:
        return by_an_index(delete) if self.vendor == "mysql" else delete


Spell = Callable[[SingleStatement, Any], str]


def _listed(assigned: dict[str, str]) -> str:
    return ", ".join(f"{column} = {value}" for column, value in assigned.items())


def _holding(kind: Kind[Any]) -> str:
    """An update that locks rows and changes nothing.

    It sets ``prefix`` where a table has one. That is in no index, which SQLite would rewrite.
    """
    column = _parent(kind) if kind.parent else "scope" if kind is OUTBOX_ITEM else "prefix"
    return f"UPDATE {table(kind)} SET {column} = {column}"


def _parent(kind: Kind[Any]) -> str:
    return kind["parent"].by[0]


def _postgres_type(kind: Kind[Any], name: str) -> str:
    field = model_of(kind)._meta.get_field(kind.column(name))
    return next((sql for form, sql in _POSTGRES_TYPES.items() if isinstance(field, form)), "text")

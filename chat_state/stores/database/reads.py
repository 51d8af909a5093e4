"""Builds one statement for any number of queries, so that they see one moment."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from chat_state.stores.backend import Count, Found, Get, Query, Range, Rows
from chat_state.stores.database import statements
from chat_state.stores.database.sql import Statement, list_shape, model_of, table, where_shape
from chat_state.stores.schema import Index

_CLOCK = -1
_CURSOR = itemgetter(-2, -1)
_NO_CURSOR = ("NULL", "NULL")


def shape(query: Any, in_json: bool) -> tuple[Any, ...]:
    """A cache key, equal for queries that can use the same statement."""
    if type(query) is Get:
        kind, ids, fields, where, durable = query
        return (
            kind,
            list_shape(ids, in_json),
            fields,
            where and where_shape(where, in_json),
            durable,
        )
    if type(query) is Count:
        return (query.of,)
    index, _, fields, _, start, stop, where, descending, after, _ = query
    bounds = type(start), type(stop), after and type(after[0])
    return index, fields, bounds, where and where_shape(where, in_json), descending


class _Select(NamedTuple):
    number: int
    table: str
    columns: Sequence[str]
    source: str


class Read(Statement):
    """One statement for several queries. Each row has its query's number; one more has the clock.

    On PostgreSQL a row is JSON, which is quicker to fetch. SQLite's JSON would round times, so
    elsewhere each list of fields has its own columns, which are null in all other rows.
    """

    def __init__(self, vendor: str, prefix: str, queries: Sequence[Query]) -> None:
        super().__init__(vendor, prefix, queries, in_json=vendor == "postgresql")
        selects, durable = [], []
        for self.at, query in enumerate(queries):
            selects.append(select := self._spell(query))
            if isinstance(query, Get) and query.durable and self.in_json:
                durable.append(f"EXISTS (SELECT {select.source})")
        selects.append(_Select(_CLOCK, "", [self.now], ""))
        self._ordered = [(at, q.descending) for at, q in enumerate(queries) if isinstance(q, Range)]
        self._count = len(selects)
        parts = self._as_json(selects) if self.in_json else self._in_columns(selects)
        flush = [f"flush AS ({statements.flush_if(' OR '.join(durable))})"] if durable else []
        self.set_text(" UNION ALL ".join(parts), flush)

    def rows(self, fetched: list[Any]) -> Rows:
        found: list[list[Found]] = [[] for _ in range(self._count)]
        if self.in_json:
            for (values,) in fetched:
                found[values.pop()].append(values)
        else:
            for row in fetched:
                found[row[0]].append(row[self._slices[row[0]]])
        for at, descending in self._ordered:
            # No database promises to keep the order of a union's parts.
            found[at].sort(key=_CURSOR, reverse=descending)
        return Rows(float(found.pop()[0][0]), found)

    def _as_json(self, selects: list[_Select]) -> list[str]:
        return [
            f"(SELECT json_build_array({', '.join(columns)}, {number}) {source})"
            for number, _, columns, source in selects
        ]

    def _in_columns(self, selects: list[_Select]) -> list[str]:
        # Queries of the same fields share columns, since any cursor is a number or an id.
        groups = [(select.table, *select.columns[:-2]) for select in selects]
        places, width = dict[tuple[str, ...], slice](), 1
        for group, select in zip(groups, selects, strict=True):
            if group not in places:
                places[group] = slice(width, width := width + len(select.columns))
        self._slices, parts = [places[group] for group in groups], []
        for place, (number, _, columns, source) in zip(self._slices, selects, strict=True):
            values = [str(number), *["NULL"] * (width - 1)]
            values[place] = columns
            part = f"(SELECT {', '.join(values)} {source})"
            parts.append(f"SELECT * FROM {part}" if self.vendor == "sqlite" else part)
        return parts

    def _spell(self, query: Query) -> _Select:
        name = table(kind := query.kind if isinstance(query, Get) else query.of.kind)
        if isinstance(query, Count):
            source = f"FROM {name} WHERE {' AND '.join(self._in_group(query.of))}"
            return _Select(self.at, name, ["count(*)", *_NO_CURSOR], source)
        columns = [self.column(kind, field) for field in query.fields]
        if isinstance(query, Get):
            return _Select(
                self.at, name, [*columns, *_NO_CURSOR], f"FROM {name} WHERE {self.these(kind)}"
            )
        order = kind.column(query.of.order) if query.of.order != "id" else "id"
        hint = _hint(query.of, order) if self.vendor == "mysql" else ""
        source = f"FROM {name} {hint} WHERE {self._range(query, order)}"
        return _Select(self.at, name, [*columns, order, "id"], source)

    def _range(self, query: Range, order: str) -> str:
        """The conditions, order and limit of a range. Ties are ordered by primary key."""
        index, conditions = query.of, self._in_group(query.of)
        has_ties = not (order == "id" or index.is_numbered or index.has_no_ties)
        keys = [order, "id"] if has_ties else [order]
        if order != "id":
            conditions.append(f"{order} IS NOT NULL")
        elif self.vendor == "postgresql":
            # As a range, so that the planner cannot take the primary key's index for this order.
            group, value = conditions.pop().split(" = ")
            conditions.append(f"{group} BETWEEN {value} AND {value}")
            keys.insert(0, group)
        for bound, test in (("start", ">="), ("stop", "<=")):
            if getattr(query, bound) is not None:
                conditions.append(f"{order} {test} {self.value(bound)}")
        if query.after:
            past, last = "<" if query.descending else ">", self.param("after", 0)
            ties = f"OR id {past} {self.param('after', 1)}" if has_ties else ""
            conditions += [f"{order} {past}= {last}", f"({order} {past} {last} {ties})"]
        # Only in an index of all records can another index be of use for the other conditions.
        rest = self.filter(index.kind) if index.by else ""
        conditions += [] if index.by else self.conditions(index.kind)
        by = ", ".join(key + " DESC" * query.descending for key in keys)
        return f"{' AND '.join(conditions)}{rest} ORDER BY {by} LIMIT {self.param('limit')}"

    def _in_group(self, index: Index) -> list[str]:
        by = enumerate(self.column(index.kind, name) for name in index.by)
        return [f"{name} = {self.param('group', at)}" for at, name in by] or ["prefix = %(prefix)s"]


def _hint(index: Index, order: str) -> str:
    """An index hint.

    If one group is most of a table, MariaDB would sort it or walk its primary key.
    """
    meta, wanted = (
        model_of(index.kind)._meta,
        [*map(index.kind.column, index.by), *[order] * (index.order != "id")],
    )
    declared = (*meta.indexes, *meta.constraints)
    fitting = [each.name for each in declared if [*each.fields[: len(wanted)]] == wanted]
    return f"FORCE INDEX ({', '.join(fitting)})" if fitting else "IGNORE INDEX (PRIMARY)"

"""Records as values, and indexes as rankings, in the journal's transactions."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any

from chat_state.stores import damage
from chat_state.stores.backend import (
    BATCH,
    ID,
    Add,
    Applied,
    Backend,
    Count,
    Delete,
    Found,
    FromNow,
    Get,
    Guard,
    Has,
    Patch,
    Put,
    Query,
    Range,
    Refused,
    Rows,
    Write,
)
from chat_state.stores.defaults.journal import Journal, Transaction
from chat_state.stores.defaults.ranking import NEVER, Pair, Ranking
from chat_state.stores.schema import Index, Kind, Row, Where

_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "<=": lambda value, bound: value is not None and value <= bound,
    ">": lambda value, bound: value is not None and value > bound,
    "in": lambda value, listed: value in listed,
    "not in": lambda value, listed: value not in listed,
}
_SHORTEST_TTL = 0.001


class JournalBackend(Backend):
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def read(self, queries: Iterable[Query], *, to_write: bool = False) -> Rows:
        with self._journal.transaction() as tx:
            return Rows(tx.now, [*map(Records(tx).find, queries)])

    def write(self, guards: Sequence[Guard], changes: Iterable[Write]) -> Applied | Refused:
        with self._journal.transaction() as tx:
            records = Records(tx)
            if refusing := next((guard for guard in guards if not records.holds(guard)), None):
                return Refused(refusing)
            return Applied([*map(records.make, changes)])

    def ids(self, kind: Kind[Any]) -> Iterator[list[str]]:
        page: list[Pair] = []
        while True:
            with self._journal.transaction() as tx:
                everyone = Ranking(tx, kind.name).pairs(page[-1] if page else None)
                if not (page := [*islice(everyone, BATCH)]):
                    return
            yield [id_ for _, id_ in page]

    def groups(self, index: Index) -> list[str]:
        with self._journal.transaction() as tx:
            return [group for _, group in _groups(tx, index).pairs()]


class Records:
    """Runs queries, guards and writes in one transaction of the journal."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx

    def find(self, query: Query) -> list[Found]:
        if isinstance(query, Count):
            return [[sum(1 for _ in self._ranking(*query).pairs())]]
        if isinstance(query, Get):
            found = (self._found(query.kind, query, [0, id_]) for id_ in {*query.ids} - {""})
            return [*filter(None, found)]
        found = (self._found(query.of.kind, query, pair) for pair in self._pairs(query))
        return [*islice(filter(None, found), query.limit)]

    def holds(self, guard: Guard) -> bool:
        row = self._row(guard.kind, guard.id)
        return bool(row and self._meets(row, guard.where)) if isinstance(guard, Has) else not row

    def make(self, write: Write) -> int:
        kind = write.kind
        if isinstance(write, Add):
            return self._add(write)
        if isinstance(write, Put):
            return self._save(write, write.row["id"], self._row(kind, write.row["id"]))
        rows = ((id_, self._row(kind, id_)) for id_ in write.ids)
        if isinstance(write, Patch):
            return sum(
                self._save(write, i, r) for i, r in rows if r and self._meets(r, write.where)
            )
        return sum(
            self._remove(kind, i, r) for i, r in rows if not r or self._meets(r, write.where)
        )

    # Reads

    def _row(self, kind: Kind[Any], id_: str) -> Row | None:
        """The record's row. None if it is missing or damaged."""
        stored = self._tx.get(kind.name, id_)
        if isinstance(stored, dict):
            return kind.blank | stored | {"id": id_}
        # Nothing lists some of what earlier releases stored, so no conversion can reach it.
        if stored is True:
            return kind.blank | {"id": id_, "expires_at": NEVER}
        if isinstance(stored, str) and kind.one_per_conversation and kind.content:
            return kind.blank | {"id": id_, kind.content[0]: stored}
        if stored is not None:
            damage.report(f"The record {id_} is damaged")
        return None

    def _found(self, kind: Kind[Any], query: Get | Range, pair: Pair) -> Found | None:
        if row := self._row(kind, pair[1]):
            wanted = self._meets(row, query.where)
            return [*map(row.__getitem__, query.fields), *pair] if wanted else None
        if self._tx.has(kind.name, pair[1]):  # Whoever asks for ids alone can still delete it.
            return [pair[1], *pair] if query.fields == ID else None
        if isinstance(query, Range):
            damage.report(f"The record {pair[1]} is missing")
            self._ranking(query.of, query.group).remove(pair)
        return None

    def _pairs(self, query: Range) -> Iterator[Pair]:
        start, stop = self._given(query.start), self._given(query.stop)
        first, last = (stop, start) if query.descending else (start, stop)
        # No id is empty, and all sort before a tilde.
        edge = None if first is None else [first, "~" if query.descending else ""]
        after = [*query.after] if query.after else edge
        pairs = self._ranking(query.of, query.group).pairs(after, descending=query.descending)
        is_within = operator.ge if query.descending else operator.le
        return takewhile(lambda pair: last is None or is_within(pair[0], last), pairs)

    def _meets(self, row: Row, where: Where) -> bool:
        return all(_TESTS[test](row[name], self._given(value)) for name, test, value in where)

    def _given(self, value: Any) -> Any:
        return self._tx.now + value if isinstance(value, FromNow) else value

    def _ranking(self, index: Index, group: Sequence[str]) -> Ranking:
        return Ranking(self._tx, index.kind.name, index.name, *group)

    # Writes

    def _add(self, add: Add) -> int:
        row = dict(add.row)
        for index in (each for each in add.kind.indexes.values() if each.is_numbered):
            newest = self._ranking(index, [row[name] for name in index.by]).pairs(descending=True)
            row[index.order] = next(newest, [-1])[0] + 1
        self._save(Put(add.kind, row, add.times), row["id"], None)
        if add.cap:
            index, cap = add.kind.capped_index, add.cap
            group = tuple(row[name] for name in index.by)
            old = self.find(
                Range(index, group, ID, row[index.order] + 1, stop=row[index.order] - cap)
            )
            self.make(Delete(add.kind, [found[0] for found in old]))
        return 1

    def _save(self, write: Put | Patch, id_: str, old: Row | None) -> int:
        kind, row = write.kind, {**(old or write.kind.blank), **write.row, "id": id_}
        row |= {name: self._time(at) for name, at in write.times.items()}
        row |= {name: old[name] for name in write.keeps if old and old[name]}
        if old and isinstance(write, Put):
            row |= {name: old[name] + row[name] for name in write.adds}
        self._reindex(kind, old, row)
        expires = kind.uses_ttl and self._meets(row, kind.expires_if)
        ttl = max(row["expires_at"] - self._tx.now, _SHORTEST_TTL) if expires else None
        stored = {name: row[name] for name, blank in kind.blank.items() if row[name] != blank}
        self._tx.put((kind.name, id_), stored, ttl)
        return 1

    def _time(self, seconds: float | None) -> float | None:
        """The time that is ``seconds`` from now.

        For 0 it never goes back, though another writer's clock may be ahead of ours.
        """
        if seconds != 0:
            return seconds and self._tx.now + seconds
        self._tx.put(("latest",), now := max(self._tx.now, self._tx.get("latest") or 0))
        return now

    def _remove(self, kind: Kind[Any], id_: str, old: Row | None) -> int:
        if not self._tx.has(kind.name, id_):
            return 0
        for child in kind.children:
            own = self._ranking(child["parent"], (id_,)).pairs()
            self.make(Delete(child, [child_id for _, child_id in own]))
        self._reindex(kind, old, None)
        self._tx.delete(kind.name, id_)
        return 1

    def _reindex(self, kind: Kind[Any], old: Row | None, new: Row | None) -> None:
        if kind.content and not kind.parent and (row := new or old):
            everyone = Ranking(self._tx, kind.name)
            (everyone.add if new else everyone.remove)([0, row["id"]])
        for name, index in kind.indexes.items():
            before, after = _index_entry(index, old), _index_entry(index, new)
            if before == after or (name == "expiry" and kind.uses_ttl):
                continue
            if before:
                (ranking := self._ranking(index, before[0])).remove(before[1])
                if index.lists_groups and not any(ranking.pairs()):
                    _groups(self._tx, index).remove([0, *before[0]])
            if after:
                self._ranking(index, after[0]).add(after[1])
                if index.lists_groups:
                    _groups(self._tx, index).add([0, *after[0]])


def _index_entry(index: Index, row: Row | None) -> tuple[list[str], Pair] | None:
    """A row's group in an index, and its pair in that ranking. None if the index leaves it out."""
    if row is None or not all(group := [row[name] for name in index.by]):
        return None
    scores = [row[name] for name in index.kind.order_of(index)] or [0]
    score = next((each for each in scores if each is not None), None)
    return None if score is None else (group, [score, row["id"]])


def _groups(tx: Transaction, index: Index) -> Ranking:
    return Ranking(tx, index.kind.name, "groups of", index.name)

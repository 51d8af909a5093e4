"""Removes expired locks, values and lists in batches, beside traffic and other sweeps."""

from collections.abc import Iterator
from typing import Any

from django.db.models import Exists, OuterRef, QuerySet

from chat_state import models
from chat_state.stores.database.database import Database, Table
from chat_state.stores.database.queries import delete

# More ids than this in one DELETE would pass SQLite's limit on parameters.
_LARGEST_BATCH = 30_000

_ROWS: dict[str, QuerySet[Any]] = {
    "locks": models.Lock.objects.all(),
    "values": models.CacheEntry.objects.all(),
    "lists": models.Sequence.objects.all(),
}


def due_batches(
    database: Database, rows: QuerySet[Any], column: str, size: int
) -> Iterator[list[Any]]:
    """Batches of the ids of ``rows``, along the index on ``column``.

    Each batch starts where the last ended: deleted index entries linger, and would be walked over
    again. Rows that tie at the boundary and are still there are skipped by id.
    """
    size = min(size, _LARGEST_BATCH)
    ordered = rest = rows.order_by(column).values_list("pk", column)
    seen: set[Any] = set()
    while found := database.run(lambda c: list(rest.using(c.alias)[: size + len(seen)])):  # noqa: B023
        fresh = [row for row in found if row[0] not in seen][:size]
        if fresh:
            yield [id_ for id_, _ in fresh]
        if len(fresh) < size:
            return
        # A datetime is rounded to a microsecond, so step back past that.
        edge = fresh[-1][1].timestamp() - 1e-6
        done = seen | {id_ for id_, _ in fresh}
        seen = {id_ for id_, at in found if id_ in done and at.timestamp() >= edge - 1e-6}
        rest = ordered.filter(**{f"{column}__gte": edge})


def purge(
    database: Database, rows: QuerySet[Any], column: str, size: int, dry_run: bool
) -> Iterator[int]:
    if dry_run:
        yield database.run(lambda c: rows.using(c.alias).count(), long=True)
        return
    for ids in due_batches(database, rows, column, size):
        yield _delete(database, rows, ids)


def _delete(database: Database, rows: QuerySet[Any], ids: list[Any]) -> int:
    # The conditions are tested again, for a row may have been renewed since it was selected.
    return database.run(lambda c: delete(rows.using(c.alias).filter(pk__in=ids)), long=True)


class Sweeper(Table):
    def sweep(self, kind: str, size: int, dry_run: bool) -> Iterator[int]:
        expired = {
            "prefix": self.prefix,
            "expires_at__lte": self.database.now(),
        }
        rows = _ROWS[kind].filter(**expired)
        if kind == "lists" and not dry_run:
            yield from self._sweep_lists(rows, size)
            return
        yield from purge(self.database, rows, "expires_at", size, dry_run)

    def _sweep_lists(self, heads: QuerySet[Any], size: int) -> Iterator[int]:
        """Delete expired lists, items first.

        An expired list's items stay dead, whatever comes next.
        """
        items = models.SequenceItem.objects.all()
        emptied = heads.filter(~Exists(items.filter(sequence=OuterRef("id"))))
        for ids in due_batches(self.database, heads, "expires_at", size):
            dead = items.filter(sequence__in=heads.filter(pk__in=ids)).values_list("pk", flat=True)
            while batch := self._first(dead, min(size, _LARGEST_BATCH)):
                _delete(self.database, items, batch)
            yield _delete(self.database, emptied, ids)

    def _first(self, rows: QuerySet[Any, Any], count: int) -> list[Any]:
        return self.database.run(lambda c: list(rows.using(c.alias)[:count]))

"""Rewrites stored content a row at a time, beside live traffic."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.db.models import QuerySet

from chat_state import models
from chat_state.stores.database.database import Table
from chat_state.stores.database.queries import in_pages
from chat_state.stores.ids import state_tag
from chat_state.stores.records import Scope
from chat_state.stores.storage import Rewrite

# A row may hold 8 MiB.
_PAGE = 50
# Each table, the way to its key prefix, and its columns of content.
_CONTENT: list[tuple[Any, str, tuple[str, ...]]] = [
    (models.CacheEntry, "prefix", ("value",)),
    (models.SequenceItem, "sequence__prefix", ("value",)),
    (models.ThreadState, "prefix", ("value",)),
    (models.Turn, "prefix", ("payload", "error")),
    (models.TurnStep, "turn__prefix", ("value",)),
    (models.Action, "prefix", ("terms",)),
    (models.TranscriptEntry, "prefix", ("text", "data")),
]


class Rewriter(Table):
    def rewrite(self, scopes: Sequence[Scope], change: Rewrite) -> Iterator[int]:
        # First, since an item that is applied meanwhile moves to the tables that come after.
        outbox = models.OutboxItem.objects.filter(scope__in=[scope.id for scope in scopes])
        yield from self._rewrite(outbox, ("value",), change)
        for model, prefix, columns in _CONTENT:
            yield from self._rewrite(model.objects.filter(**{prefix: self.prefix}), columns, change)

    def _rewrite(
        self, rows: QuerySet[Any], columns: Sequence[str], change: Rewrite
    ) -> Iterator[int]:
        for page in in_pages(self.database, rows.values_list("pk", *columns), _PAGE):
            yield sum(
                self._swap(rows.model, pk, column, old, new)
                for pk, *values in page
                for column, old in zip(columns, values, strict=True)
                if (new := change(old)) != old
            )

    def _swap(self, model: Any, pk: object, column: str, old: str, new: str) -> int:
        row = model.objects.filter(pk=pk, **{column: old})
        fields = {column: new} | ({"tag": state_tag(new)} if model is models.ThreadState else {})
        return int(self.database.run(lambda c: row.using(c.alias).update(**fields)))

"""Rewrites a store's own values, lists and queues a row at a time, beside live traffic."""

from collections.abc import Iterator
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import F, QuerySet

from chat_state import models
from chat_state.stores.chat.upkeep import Rewrite
from chat_state.stores.database.database import Table
from chat_state.stores.database.queries import in_pages

# A row may hold 8 MiB.
_PAGE = 50


class Rewriter(Table):
    def rewrite(self, change: Rewrite) -> Iterator[int]:
        values = models.CacheEntry.objects.filter(prefix=self.prefix)
        for page in in_pages(self.database, values.values_list("pk", "value", "key"), _PAGE):
            yield sum(
                self._swap(values, pk, old, change(old, f"value:{key}")) for pk, old, key in page
            )
        items = models.SequenceItem.objects.filter(sequence__prefix=self.prefix)
        named = items.values_list("pk", "value", "sequence__kind", "sequence__key")
        for page in in_pages(self.database, named, _PAGE):
            yield sum(
                self._swap(items, pk, old, change(old, f"{kind}:{key}"))
                for pk, old, kind, key in page
            )

    def _swap(self, rows: QuerySet[Any], pk: object, old: str, new: str) -> int:
        def swap(connection: BaseDatabaseWrapper) -> int:
            """Compare, then set: MySQL would refuse one statement with two large values."""
            row = rows.model.objects.using(connection.alias).filter(pk=pk)
            return int(row.filter(value=old).update(value=F("value")) and row.update(value=new))

        return 0 if new == old else self.database.run(swap, atomic=True)

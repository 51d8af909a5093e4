"""The rows behind ``stores.outbox``, in one database."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from django.db import connections

from chat_state.models import OutboxItem
from chat_state.stores.database.database import Database
from chat_state.stores.database.queries import delete, in_pages

T = TypeVar("T")

_INSERT = """INSERT INTO chat_state_outboxitem (scope, conversation_ref, user_ref, value)
VALUES (%s, %s, %s, %s)"""


class OutboxTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, *row: str) -> int:
        """Insert an item on the caller's connection.

        The ORM would take longer than all the rest of a notice.
        """
        connection = connections[self._database.alias]
        returns = connection.vendor == "postgresql"
        with connection.cursor() as cursor:
            cursor.execute(_INSERT + " RETURNING id" * returns, row)
            return int(cursor.fetchone()[0] if returns else cursor.lastrowid)

    def committed(self, scopes: Sequence[str]) -> Iterator[tuple[int, str]]:
        rows = OutboxItem.objects.filter(scope__in=scopes).values_list("pk", "scope")
        return (row for page in in_pages(self._database, rows) for row in page)

    def value(self, number: int) -> str | None:
        row = OutboxItem.objects.filter(pk=number).values_list("value", flat=True)
        return self._database.run(lambda connection: row.using(connection.alias).first())

    def replace(self, number: int, value: str) -> int:
        row = OutboxItem.objects.filter(pk=number)
        return self._database.run(
            lambda connection: row.using(connection.alias).update(value=value)
        )

    def erase(self, **conditions: object) -> int:
        rows = OutboxItem.objects.filter(**conditions)
        return self._database.run(lambda connection: delete(rows.using(connection.alias)))

    def remove_after(self, number: int, apply: Callable[[], T]) -> T | None:
        """Delete an item and call ``apply``, in one transaction.

        Returns None if the item is gone. A rival waits meanwhile, and then finds it gone, so items
        are applied in their order.
        """
        return self._database.run_together(lambda _: apply() if self.erase(pk=number) else None)

"""The rows behind ``stores.outbox``, in one database."""

from collections.abc import Callable, Iterator, Sequence

from django.db.backends.base.base import BaseDatabaseWrapper

from chat_state.models import OutboxItem
from chat_state.stores.database.database import Database
from chat_state.stores.database.queries import delete, in_pages


class OutboxTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, scope: str, value: str) -> int:
        return OutboxItem.objects.using(self._database.alias).create(scope=scope, value=value).pk

    def committed(self, scopes: Sequence[str]) -> Iterator[tuple[int, str]]:
        rows = OutboxItem.objects.filter(scope__in=scopes).values_list("pk", "scope")
        return (row for page in in_pages(self._database, rows) for row in page)

    def value(self, number: int) -> str | None:
        row = OutboxItem.objects.filter(pk=number).values_list("value", flat=True)
        return self._database.run(lambda connection: row.using(connection.alias).first())

    def replace(self, number: int, old: str, new: str | None) -> int:
        """With no ``new`` value, it is deleted."""

        def work(connection: BaseDatabaseWrapper) -> int:
            row = OutboxItem.objects.using(connection.alias).filter(pk=number, value=old)
            return delete(row) if new is None else row.update(value=new)

        return self._database.run(work)

    def take(self, number: int, apply: Callable[[str], object]) -> None:
        def work(connection: BaseDatabaseWrapper) -> None:
            row = OutboxItem.objects.using(connection.alias).filter(pk=number)
            # This waits for a rival that has it, so items are applied in their order.
            if row.update(scope=""):
                apply(row.values_list("value", flat=True).get())
                delete(row)

        self._database.run_together(work)

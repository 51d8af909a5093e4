from collections.abc import Callable, Iterator, Sequence

from django.db.backends.base.base import BaseDatabaseWrapper

from chat_state.models import OutboxItem
from chat_state.process.offload import in_thread
from chat_state.stores.database.database import Table
from chat_state.stores.database.queries import delete, in_pages
from chat_state.stores.records import Scope
from chat_state.stores.storage import OutboxStorage


class Outbox(Table, OutboxStorage):
    def add(self, scope: Scope, value: str) -> int:
        items = OutboxItem.objects.using(self.database.alias)
        return in_thread(self.database, items.create, scope=scope.id, value=value).pk

    def committed(self, scopes: Sequence[Scope]) -> Iterator[tuple[int, str]]:
        rows = OutboxItem.objects.filter(scope__in=[scope.id for scope in scopes])
        for page in in_pages(self.database, rows.values_list("pk", "scope")):
            yield from page

    def take(self, number: int, apply: Callable[[str], object]) -> None:
        def work(connection: BaseDatabaseWrapper) -> None:
            row = OutboxItem.objects.using(connection.alias).filter(pk=number)
            # This waits for a rival that has it, so items are applied in their order.
            if row.update(scope=""):
                apply(row.values_list("value", flat=True).get())
                delete(row)

        self.database.run_together(work)

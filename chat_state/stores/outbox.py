"""Changes that are written in the caller's own transaction, and applied once that commits.

Whatever the store is, they are rows of a table in the caller's database.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from django.apps import apps
from django.conf import settings
from django.db import router

from chat_state.process.offload import in_thread
from chat_state.stores.chat.fences import ItemGone
from chat_state.stores.chat.upkeep import Rewrite
from chat_state.stores.codec import opened, to_stored
from chat_state.stores.outages import TIMEOUT
from chat_state.stores.records import Scope
from chat_state.stores.storage import Storage

if TYPE_CHECKING:
    from chat_state.stores.database.outbox import OutboxTable

T = TypeVar("T")


class Item(NamedTuple):
    using: str
    number: int
    scope: str


class Outbox:
    """A store marks each other database that has had an item, so that none is polled in vain."""

    def __init__(self, storage: Storage, *, is_durable: bool) -> None:
        self._storage, self._is_durable = storage, is_durable

    def can_use(self, using: str) -> bool:
        """Whether this database has the table."""
        if using == self._storage.backend.using:
            return True
        if not (self._is_durable and apps.is_installed("chat_state")):
            return False
        return router.allow_migrate_model(using, apps.get_model("chat_state", "OutboxItem"))

    def add(self, using: str, scope: Scope, value: str) -> Item:
        """Write it on the caller's connection."""
        if using != self._storage.backend.using and using not in self._aliases():
            self._storage.jobs.mark(_job(using))
        stored = to_stored(value, _place(scope.id))
        return Item(
            using, in_thread(self._storage, self._table(using).add, scope.id, stored), scope.id
        )

    def committed(self, scopes: Sequence[Scope]) -> Iterator[Item]:
        """Those that are left, in their order."""
        for using in self._aliases():
            found = self._table(using).committed([scope.id for scope in scopes])
            yield from (Item(using, *row) for row in found)

    def value(self, item: Item) -> str | None:
        """None if it is gone."""
        stored = self._table(item.using).value(item.number)
        return stored and opened(stored, _place(item.scope))

    def take(self, item: Item, apply: Callable[[int | None], T]) -> T | None:
        """Unless it is gone: apply it, and remove it.

        ``apply`` gets the ``outbox_item`` for its change, and gives something true if it has made
        one. In the store's own database, that commit removes the item. Elsewhere a crash can come
        between the two, and repeat ``apply``.
        """
        table = self._table(item.using)
        if item.using != self._storage.backend.using:
            return table.remove_after(item.number, partial(apply, None))
        try:
            if not (result := apply(item.number)):
                table.remove(item.number)
        except ItemGone:
            return None
        return result

    def remove_if(self, scope: Scope, is_unwanted: Callable[[str], bool]) -> int:
        """Remove some of a channel's items without applying them, and count those."""
        return sum(
            self._table(item.using).remove(item.number)
            for item in self.committed([scope])
            if (value := self.value(item)) and is_unwanted(value)
        )

    def rewrite(self, scopes: Sequence[Scope], change: Rewrite) -> Iterator[int]:
        for using, number, scope in self.committed(scopes):
            old = self._table(using).value(number)
            if old and (new := change(old, _place(scope))) != old:
                yield self._table(using).replace(number, old, new)

    def _aliases(self) -> list[str]:
        own = self._storage.backend.using
        others = {_job(using): using for using in settings.DATABASES if using != own}
        marked = self._storage.jobs.last_runs(*others) if others and self._is_durable else ()
        return [*filter(None, [own]), *(others[job] for job in marked)]

    def _table(self, using: str) -> "OutboxTable":
        from chat_state.stores.database.outbox import OutboxTable  # noqa: PLC0415

        backend: Any = self._storage.backend
        return OutboxTable(backend.database if using == backend.using else _database(using))


@cache
def _database(using: str) -> Any:
    from chat_state.stores.database.database import Database  # noqa: PLC0415

    return Database(using, TIMEOUT, prepare=False)


def _job(using: str) -> str:
    return f"outbox in {using}"


def _place(scope_id: str) -> str:
    return f"outbox:{scope_id}"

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
from chat_state.stores.base import StateStore
from chat_state.stores.chat.fences import ItemGone
from chat_state.stores.chat.upkeep import Rewrite
from chat_state.stores.codec import decrypt_or_mark, to_stored
from chat_state.stores.outages import TIMEOUT
from chat_state.stores.records import Conversation, Scope

if TYPE_CHECKING:
    from chat_state.stores.database.outbox import OutboxTable

T = TypeVar("T")


class Item(NamedTuple):
    using: str
    number: int
    scope: str


class Outbox:
    """One store's outbox.

    The store notes which other databases have held an item, to poll only those.
    """

    def __init__(self, store: StateStore) -> None:
        self._storage, self._is_durable = store.storage, store.durable

    def can_use(self, using: str) -> bool:
        """Whether this database has the outbox table."""
        if using == self._storage.backend.using:
            return True
        if not (self._is_durable and apps.is_installed("chat_state")):
            return False
        return router.allow_migrate_model(using, apps.get_model("chat_state", "OutboxItem"))

    def aliases(self) -> list[str]:
        """The databases that may have items."""
        own = self._storage.backend.using
        usable = (using for using in settings.DATABASES if using != own and self.can_use(using))
        others = {_job(using): using for using in usable}
        marked = self._storage.jobs.last_runs(*others) if others else ()
        return [*filter(None, [own]), *(others[job] for job in marked)]

    def add(self, using: str, conversation: Conversation, user_ref: str, value: str) -> Item:
        """Write an item on the caller's connection, and so in the caller's transaction."""
        scope = conversation.scope
        row = scope, conversation.id, user_ref, to_stored(value, _label(scope))
        number = in_thread(self._storage, self._table(using).add, *row)
        if using != self._storage.backend.using and using not in self.aliases():
            self._storage.jobs.mark(_job(using))
        return Item(using, number, scope)

    def committed(self, using: str, scopes: Sequence[Scope]) -> Iterator[Item]:
        """The committed items of these channels that are still in the outbox, in order."""
        found = self._table(using).committed([scope.id for scope in scopes])
        return (Item(using, *row) for row in found)

    def value(self, item: Item) -> str | None:
        """The item's decrypted value. None if the item is gone."""
        stored = self._table(item.using).value(item.number)
        return stored and decrypt_or_mark(stored, _label(item.scope))

    def take(self, item: Item, apply: Callable[[int | None], T]) -> T | None:
        """Apply an item and remove it. Returns None if the item is already gone.

        ``apply(number)`` puts the number into its ``Change``, whose commit then deletes the item.
        It returns something true if it has committed. Outside the store's own database the number
        is None, and a crash before the deletion repeats ``apply``.
        """
        table = self._table(item.using)
        if item.using != self._storage.backend.using:
            return table.remove_after(item.number, partial(apply, None))
        try:
            if not (result := apply(item.number)):
                table.erase(pk=item.number)
        except ItemGone:
            return None
        return result

    def erase(self, scope_id: str, **ref: str) -> int:
        """Delete the items with this ``user_ref`` or ``conversation_ref``, and count them."""
        return sum(self._table(using).erase(scope=scope_id, **ref) for using in self.aliases())

    def rewrite(self, scopes: Sequence[Scope], change: Rewrite) -> Iterator[int]:
        for using in self.aliases():
            for _, number, scope in self.committed(using, scopes):
                old = self._table(using).value(number)
                if old and (new := change(old, _label(scope))) != old:
                    yield self._table(using).replace(number, new)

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


def _label(scope_id: str) -> str:
    return f"outbox:{scope_id}"

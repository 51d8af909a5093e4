"""The channels whose records the admin shows: the project's own, and removed ones."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from django.http import HttpRequest

from chat_state import models
from chat_state.exceptions import StoreUnavailable
from chat_state.fields import unescape
from chat_state.runtime import registry
from chat_state.runtime.channel import Channel
from chat_state.runtime.setup import Setup, all_stores
from chat_state.stores import DatabaseStore, StateStore
from chat_state.stores.backend import Range
from chat_state.stores.database.queries import distinct
from chat_state.stores.identity import alias_of, identity_of
from chat_state.stores.kinds import CHAT, OWNER
from chat_state.stores.records import Scope
from chat_state.stores.storage import Storage


class Source(NamedTuple):
    """The records of one channel."""

    store: StateStore
    scope: Scope
    channel: Channel[Any] | None = None
    """None if the channel has been removed from the project."""

    @property
    def setup(self) -> Setup | None:
        return self.channel.setup if self.channel else None

    @property
    def storage(self) -> Storage:
        return self.setup.storage if self.setup else self.store.storage

    @property
    def retention(self) -> float | None:
        return self.setup.rules.retention if self.setup else None


class Sources:
    """All the sources that one request can show.

    A channel that has moved is in its old store too.
    """

    def __init__(self) -> None:
        self.by_store: dict[StateStore, dict[str, Source]] = {}
        """The sources by scope, in each store that answers.

        Store objects that reach the same records count as one.
        """
        self.clocks: dict[StateStore, float] = {}
        self.outages: list[StoreUnavailable] = []
        self.databases = databases()
        """The aliases of the databases that answer."""
        self._first: dict[object, StateStore] = {}
        self._searched_databases: set[str] = set()
        stores, channels = [*all_stores().values()], [*registry.channels.values()]
        for store in stores:
            self._try(store, partial(self._add_own, store, channels))
        for store in [*self.by_store]:
            self._try(store, partial(self._add_removed, store, channels))

    def __iter__(self) -> Iterator[Source]:
        """All sources, with the project's own channels first."""
        found = (source for own in self.by_store.values() for source in own.values())
        return iter(sorted(found, key=lambda source: source.channel is None))

    def require_all(self) -> list[Source]:
        """All sources. Raises if a store is away, for work that must not pass over one."""
        if self.outages:
            raise self.outages[0]
        return [*self]

    def _try(self, store: StateStore, add: Callable[[], None]) -> None:
        try:
            add()
        except StoreUnavailable as error:
            self.outages.append(error)
            self.databases = [each for each in self.databases if each != alias_of(store)]

    def _add_own(self, store: StateStore, channels: list[Channel[Any]]) -> None:
        own = [channel for channel in channels if channel.store is store]
        now = store.now()
        store.storage.conversion.complete(*(channel.scope for channel in own))
        store = self._first.setdefault(identity_of(store), store)
        self.clocks[store] = now
        self.by_store.setdefault(store, {}).update(
            (channel.scope.id, Source(store, channel.scope, channel)) for channel in own
        )

    def _add_removed(self, store: StateStore, channels: list[Channel[Any]]) -> None:
        if (alias := alias_of(store)) in self._searched_databases:
            return
        self._searched_databases |= {alias} if alias else set()
        current = {(identity_of(channel.store), channel.scope) for channel in channels}
        for found, scope, _ in _in_tables(alias) if alias else _in_indexes(store):
            if (identity_of(found), scope) not in current:
                home = self._first.setdefault(identity_of(found), found)
                self.clocks.setdefault(home, self.clocks[store])
                self.by_store.setdefault(home, {})[scope.id] = Source(home, scope)


def sources_of(request: HttpRequest) -> Sources:
    if "chat_state_sources" not in vars(request):
        vars(request)["chat_state_sources"] = Sources()
    found: Sources = vars(request)["chat_state_sources"]
    return found


def databases() -> list[str]:
    """The aliases of the databases that a store uses, or else of the one that has our tables."""
    stores = [store for store in all_stores().values() if isinstance(store, DatabaseStore)]
    stores.sort(key=lambda store: all(c.store is not store for c in registry.channels.values()))
    return [*dict.fromkeys(str(store.using) for store in stores or [DatabaseStore()])]


def database_store(using: str, key_prefix: str) -> DatabaseStore:
    return DatabaseStore(using=using, key_prefix=key_prefix, prepare=False)


def _in_indexes(store: StateStore) -> Iterator[Source]:
    """The channels that have a chat or a private conversation."""
    backend = store.storage.backend
    for index in (CHAT["latest"], OWNER["channel"]):
        for scope_id in backend.groups(index):
            for name, *_ in backend.find(Range(index, (scope_id,), ("channel",), 1)):
                yield Source(store, Scope(scope_id, unescape(name)))


def _in_tables(using: str) -> Iterator[Source]:
    """The channels in a database, under any key prefix."""
    tables: list[Any] = [
        models.TranscriptEntry,
        models.Turn,
        models.Action,
        models.ConversationOwner,
    ]
    for table in tables:
        for id_, channel, prefix in distinct(
            table.objects.using(using), "scope", "channel", "prefix"
        ):
            yield Source(database_store(using, prefix), Scope(id_, channel))

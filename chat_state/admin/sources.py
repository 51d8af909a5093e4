"""The channels whose records the admin shows: the project's own, and removed ones."""

from collections.abc import Iterator
from dataclasses import dataclass, field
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
from chat_state.stores.kinds import CHAT
from chat_state.stores.records import Scope
from chat_state.stores.storage import Storage


class Source(NamedTuple):
    """The records of one channel."""

    store: StateStore
    scope: Scope
    channel: Channel[Any] | None = None
    """None if it is no longer in the project."""

    @property
    def setup(self) -> Setup | None:
        return self.channel.setup if self.channel else None

    @property
    def storage(self) -> Storage:
        return self.setup.storage if self.setup else self.store.storage

    @property
    def retention(self) -> float | None:
        return self.setup.rules.retention if self.setup else None


@dataclass
class Sources:
    """All that one request can show."""

    by_scope: dict[str, Source] = field(default_factory=dict)
    clocks: dict[StateStore, float] = field(default_factory=dict)
    """The time on each store that answers."""
    outages: list[StoreUnavailable] = field(default_factory=list)
    """Of the other stores, whose channels are left out."""

    def __iter__(self) -> Iterator[Source]:
        return iter(self.by_scope.values())

    def by_store(self) -> dict[StateStore, Storage]:
        return {source.store: source.storage for source in self}


def sources_of(request: HttpRequest) -> Sources:
    if "chat_state_sources" not in vars(request):
        vars(request)["chat_state_sources"] = _find_sources()
    found: Sources = vars(request)["chat_state_sources"]
    return found


def source_of(channel: Channel[Any]) -> Source:
    return Source(channel.store, channel.scope, channel)


def databases() -> list[str]:
    """The aliases of those that a store uses, or else the one that has our tables."""
    stores = [store for store in all_stores().values() if isinstance(store, DatabaseStore)]
    stores.sort(key=lambda store: all(c.store is not store for c in registry.channels.values()))
    return [*dict.fromkeys(str(store.using) for store in stores or [DatabaseStore()])]


def database_store(using: str, key_prefix: str) -> DatabaseStore:
    return DatabaseStore(using=using, key_prefix=key_prefix, prepare=False)


def _find_sources() -> Sources:
    sources, channels = Sources(), [*map(source_of, registry.channels.values())]
    for store in all_stores().values():
        try:
            now, own = store.now(), [each for each in channels if each.store is store]
            for channel in own:
                channel.storage.conversion.complete(channel.scope)
            using = store.storage.backend.using
            stored = [*(_in_tables(using) if using else _with_chats(store))]
        except StoreUnavailable as error:
            sources.outages.append(error)
            continue
        known = {each.scope.id for each in channels} | sources.by_scope.keys()
        found = own + [each for each in stored if each.scope.id not in known]
        sources.by_scope |= {each.scope.id: each for each in found}
        sources.clocks |= dict.fromkeys((store, *(each.store for each in found)), now)
    return sources


def _with_chats(store: StateStore) -> Iterator[Source]:
    backend = store.storage.backend
    for scope_id in backend.groups(CHAT["latest"]):
        for name, *_ in backend.find(Range(CHAT["latest"], (scope_id,), ("channel",), 1)):
            yield Source(store, Scope(scope_id, unescape(name)))


def _in_tables(using: str) -> Iterator[Source]:
    """Under any key prefix. It takes one query for each, where ``DISTINCT`` would read all rows."""
    tables: list[Any] = [models.TranscriptEntry, models.Turn, models.Action]
    for table in tables:
        rows = table.objects.using(using).order_by("scope")
        last = ""
        while row := rows.filter(scope__gt=last).values_list("scope", "channel", "prefix").first():
            last, channel, prefix = row
            yield Source(database_store(using, prefix), Scope(last, channel))


def chosen_channel(request: HttpRequest) -> Channel[Any] | None:
    """For a page that shows one at a time. By default it is the first."""
    first = next(iter(registry.channels.values()), None)
    return registry.channels.get(request.GET.get("channel", ""), first)


def channel_choices(chosen: Channel[Any] | None) -> dict[str, Any]:
    """The context of ``channel_choice.html``."""
    return {"channel_names": [*registry.channels], "channel": chosen and chosen.name}

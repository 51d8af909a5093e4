"""Which database the admin shows, and which channels are not in it."""

from typing import Any

from django.http import HttpRequest

from chat_state.runtime import registry
from chat_state.runtime.channel import Channel
from chat_state.runtime.setup import all_stores
from chat_state.stores import DatabaseStore, StateStore
from chat_state.stores.chat.turns import TurnStorage


def database() -> str:
    stores = [store for store in all_stores().values() if isinstance(store, DatabaseStore)]
    in_use = [each.store for each in registry.channels.values() if each.store in stores]
    chosen: Any = next(iter(in_use + stores), None) or DatabaseStore()
    return str(chosen.using)


def _is_in(store: StateStore, using: str) -> bool:
    return isinstance(store, DatabaseStore) and store.using == using


def channels_here() -> list[Channel]:
    using = database()
    return [channel for channel in registry.channels.values() if _is_in(channel.store, using)]


def channels_elsewhere() -> list[Channel]:
    here = channels_here()
    return [channel for channel in registry.channels.values() if channel not in here]


def channel_of(scope_id: str) -> Channel | None:
    """None if the row's channel is no longer in the project."""
    return next((channel for channel in channels_here() if channel.scope.id == scope_id), None)


def store_of(prefix: str) -> DatabaseStore:
    return DatabaseStore(using=database(), key_prefix=prefix, prepare=False)


def turns_of(prefix: str) -> TurnStorage:
    return store_of(prefix).storage.turns


def chosen_channel(request: HttpRequest) -> Channel | None:
    """For a page that shows one at a time, on any store. By default it is the first."""
    first = next(iter(registry.channels.values()), None)
    return registry.channels.get(request.GET.get("channel", ""), first)


def channel_choices(chosen: Channel | None) -> dict[str, Any]:
    """The context of ``channel_choice.html``."""
    return {"channel_names": [*registry.channels], "channel": chosen and chosen.name}

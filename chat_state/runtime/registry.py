"""The project's channels, by name."""

from typing import TYPE_CHECKING

from django.core.exceptions import ImproperlyConfigured

from chat_state.stores import StateStore, get_store
from chat_state.stores.registry import configured

if TYPE_CHECKING:
    from chat_state.runtime.channel import Channel

channels: dict[str, "Channel"] = {}


def register(channel: "Channel") -> None:
    if channels.setdefault(channel.name, channel) is not channel:
        raise ImproperlyConfigured(f"Two channels have the name {channel.name!r}.")


def all_stores() -> dict[str, StateStore]:
    """Every store of the settings by its alias, then those that only a channel knows."""
    stores = {alias: get_store(alias) for alias in configured()}
    for channel in list(channels.values()):
        if channel.store not in stores.values():
            stores[f"channel {channel.name}"] = channel.store
    return stores

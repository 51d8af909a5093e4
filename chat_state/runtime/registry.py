"""The project's channels and stores."""

from django.core.exceptions import ImproperlyConfigured

from chat_state.runtime import setup
from chat_state.runtime.channel import Channel
from chat_state.stores import StateStore, get_store
from chat_state.stores.registry import configured

channels: dict[str, Channel] = setup.channels


def setup_of(name: str) -> setup.Setup:
    """For a worker that has been given a channel's name."""
    if name not in channels:
        raise ImproperlyConfigured(
            f"This worker knows no channel {name!r}. Define it in an installed app's bots.py."
        )
    return channels[name].setup


def all_stores() -> dict[str, StateStore]:
    """Every store of the settings by its alias, then those that only a channel knows."""
    stores = {alias: get_store(alias) for alias in configured()}
    for channel in list(channels.values()):
        if channel.store not in stores.values():
            stores[f"channel {channel.name}"] = channel.store
    return stores

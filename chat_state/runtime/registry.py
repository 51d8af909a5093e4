"""The project's channels and stores."""

from chat_state.runtime.channel import channels
from chat_state.stores import StateStore, get_store
from chat_state.stores.registry import configured

__all__ = ["all_stores", "channels"]


def all_stores() -> dict[str, StateStore]:
    """Every store of the settings by its alias, then those that only a channel knows."""
    stores = {alias: get_store(alias) for alias in configured()}
    for channel in list(channels.values()):
        if channel.store not in stores.values():
            stores[f"channel {channel.name}"] = channel.store
    return stores

"""Finds the stores that sweeps, rotation, export and erasure must cover."""

from typing import TYPE_CHECKING, cast

from django.conf import settings

from chat_state.runtime.setup import all_setups, all_stores
from chat_state.stores import StateStore
from chat_state.stores.tables import lacks_tables

if TYPE_CHECKING:  # It loads the models, and ``tasks`` may import this before the apps are loaded.
    from chat_state.stores import DatabaseStore


def stores_with_data() -> dict[str, StateStore]:
    """All stores by name, except a default that has no tables and that nothing names or uses."""
    stores = all_stores()
    default, is_named = stores["default"], "default" in getattr(settings, "CHAT_STATE", {})
    is_used = any(setup.store is default for setup in all_setups())
    if not (is_named or is_used) and lacks_tables(cast("DatabaseStore", default).using):
        del stores["default"]
    return stores

"""Tells whether two store objects reach the same records. Import it only once apps are loaded."""

from chat_state.stores import DatabaseStore, StateStore


def alias_of(store: StateStore) -> str:
    """The alias of the store's database. Empty if it is no ``DatabaseStore``."""
    return str(store.using) if isinstance(store, DatabaseStore) else ""


def identity_of(store: StateStore) -> object:
    """A key that is equal for two store objects that reach the same records."""
    server = alias_of(store), getattr(store, "cache_alias", "")
    return (server, store.key_prefix) if any(server) else store

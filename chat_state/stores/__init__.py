"""Atomic storage, with no policy."""

from importlib import import_module
from typing import TYPE_CHECKING

from chat_state.stores.base import StateStore
from chat_state.stores.memory import MemoryStore
from chat_state.stores.registry import get_store

if TYPE_CHECKING:
    from chat_state.stores.database.store import DatabaseStore
    from chat_state.stores.redis.store import RedisStore

__all__ = ["DatabaseStore", "MemoryStore", "RedisStore", "StateStore", "get_store"]

# Imported on first use: the models need the app registry, and Redis is an extra.
_LAZY = {"DatabaseStore": "database", "RedisStore": "redis"}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}.store"), name)

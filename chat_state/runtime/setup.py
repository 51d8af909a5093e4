"""What a channel is made of, for the code below ``Channel`` that works on its behalf."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from chat_state.runtime.config import Rules
from chat_state.runtime.delivery.base import Delivery
from chat_state.runtime.events import Event
from chat_state.runtime.handlers import Handlers
from chat_state.stores import StateStore, get_store
from chat_state.stores.records import Scope
from chat_state.stores.storage import TurnStorage


@dataclass(frozen=True, kw_only=True)
class Setup:
    """One channel's store, rules, handlers and delivery."""

    name: str
    adapter: str | StateStore
    rules: Rules
    handlers: Handlers
    delivery: Delivery
    identify_user: Callable[[Event], object] | None
    """None if the user is the platform's actor."""
    make_agent: Callable[[str], Any] | None
    sender: object
    """The sender of its signals."""

    @property
    def store(self) -> StateStore:
        """Looked up each time, so that it follows ``override_settings``."""
        return get_store(self.adapter) if isinstance(self.adapter, str) else self.adapter

    @property
    def scope(self) -> Scope:
        """The channel within its store."""
        return Scope.of(self.store.key_prefix, self.name)

    @property
    def turns(self) -> TurnStorage:
        """Where its turns are kept."""
        return self.store.storage.turns


channels: dict[str, Any] = {}
"""Every ``Channel`` by name. Code above ``Channel`` gets it from ``registry``, with its type."""


def all_setups() -> list[Setup]:
    """Those of all the project's channels."""
    return [channel.setup for channel in list(channels.values())]

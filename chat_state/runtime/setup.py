"""What a channel is made of, for the code below ``Channel`` that works on its behalf."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.dispatch import Signal

from chat_state.log import log_signal
from chat_state.process.short_calls import call_short
from chat_state.process.user_code import call_user
from chat_state.runtime.delivery.base import Delivery
from chat_state.runtime.events.fields import optional_identifier
from chat_state.runtime.events.handlers import Handlers
from chat_state.runtime.events.payload import Reception
from chat_state.runtime.outlet import MakeOutlet, Outlet, Outlets, TranscriptOutlet
from chat_state.runtime.policy.rules import Rules
from chat_state.stores import StateStore, get_store
from chat_state.stores.chat.turns import TurnStorage
from chat_state.stores.outbox import Outbox
from chat_state.stores.records import Conversation, Scope, Snapshot, Turn
from chat_state.stores.registry import configured
from chat_state.stores.storage import Storage


@dataclass(frozen=True, kw_only=True)
class Setup:
    name: str
    adapter: str | StateStore
    rules: Rules
    handlers: Handlers
    delivery: Delivery
    identify_user: Callable[[Any], object] | None
    """None if the user is the platform's actor."""
    identify_tenant: Callable[[Any], object] | None
    make_agent: Callable[[str], Any] | None
    sender: object
    """The channel, as the sender of its signals."""
    outlets: Outlets = field(default_factory=Outlets)
    _converted: list[Storage | None] = field(default_factory=lambda: [None])

    def user_of(self, event: Any) -> str | None:
        """Return the id of an event's user. This calls ``identify_user``, if there is one."""
        if self.identify_user is None:
            return f"{event.platform}:{event.actor}" if event.actor else None
        return optional_identifier(call_user(self.identify_user, event), "identify_user's result")

    def tenant_of(self, event: Any) -> str | None:
        """Return an event's tenant. This calls ``identify_tenant``, if there is one."""
        tenant = self.identify_tenant and call_user(self.identify_tenant, event)
        return optional_identifier(tenant, "identify_tenant's result")

    @property
    def store(self) -> StateStore:
        """The channel's store. It is looked up each time, so it follows ``override_settings``."""
        return get_store(self.adapter) if isinstance(self.adapter, str) else self.adapter

    @property
    def scope(self) -> Scope:
        return Scope.of(self.store.key_prefix, self.name)

    @property
    def storage(self) -> Storage:
        """The store's ``Storage``. The first use converts this channel's old records, if any."""
        if (storage := self.store.storage) is not self._converted[0]:
            storage.conversion.complete(self.scope)
            self._converted[0] = storage
        return storage

    @property
    def turns(self) -> TurnStorage:
        return self.storage.turns

    @property
    def outbox(self) -> Outbox:
        return Outbox(self.store)

    def check_keeps_transcripts(self) -> None:
        if not self.rules.keeps_transcripts:
            raise ImproperlyConfigured(
                f"Channel {self.name!r} keeps no transcripts. "
                "Give it StoreConfig(transcripts=TranscriptsConfig())."
            )

    def outlet(self, conversation: str, given: MakeOutlet | None = None) -> Outlet | None:
        make = self.outlets.find(conversation, given)
        return make(self.sender, conversation) if make else None

    def shows_transcript(self, conversation: str) -> bool:
        """Whether people read this conversation's transcript, and not a platform's messages."""
        make = self.outlets.find(conversation)
        return isinstance(make, type) and issubclass(make, TranscriptOutlet)

    def reception(self, snapshot: Snapshot, user_id: str | None = None) -> Reception:
        return Reception(snapshot, self.turns, self.handlers, self.rules.action_retention, user_id)

    def wake(self, conversation: Conversation, turn: Turn | None = None) -> None:
        """Wake a worker for the next turn, if the delivery has any. ``turn`` saves a load."""
        self.delivery.wake_next(self.turns, conversation, turn)

    def notify(self, signal: Signal, **arguments: Any) -> None:
        """Log the signal and call its receivers, off the event loop since they may use the ORM."""
        with suppress(Exception):  # Like a receiver, a failing log handler disturbs no turn.
            log_signal(signal, self.name, **arguments)
        if signal.has_listeners(self.sender):
            call_short(signal.send_robust, self.sender, **arguments)

    def notify_turn(self, signal: Signal, turn: Turn, **more: Any) -> None:
        about = {"conversation": turn.conversation.key, "turn_id": turn.public_id}
        self.notify(signal, **about, attempt=turn.attempt, **more)

    def note_activity(self, conversation: Conversation) -> None:
        """Restart the conversation's ``state_retention``. Does nothing if the channel has none."""
        if self.rules.state_retention:
            self.storage.threads.touch(conversation)


channels: dict[str, Any] = {}
"""Every ``Channel`` by name. Code above ``Channel`` gets it from ``registry``, with its type."""


def all_setups() -> list[Setup]:
    return [channel.setup for channel in list(channels.values())]


def all_stores() -> dict[str, StateStore]:
    """Every store of the settings by its alias, then those that only a channel knows."""
    stores = {alias: get_store(alias) for alias in configured()}
    for setup in all_setups():
        if setup.store not in stores.values():
            stores[f"channel {setup.name}"] = setup.store
    return stores

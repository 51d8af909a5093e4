"""Sends a channel's signals. Call these off the event loop: receivers may use the ORM."""

from typing import Any

from django.dispatch import Signal

from chat_state.process.threads import close_unattended_connections
from chat_state.runtime.setup import Setup
from chat_state.stores.records import Turn


def notify(signal: Signal, setup: Setup, **arguments: Any) -> None:
    signal.send_robust(setup.sender, **arguments)
    close_unattended_connections()


def notify_turn(signal: Signal, setup: Setup, turn: Turn, **more: Any) -> None:
    about = {"conversation": turn.conversation.key, "turn_id": turn.public_id}
    notify(signal, setup, **about, attempt=turn.attempt, **more)

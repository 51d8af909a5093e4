from typing import TYPE_CHECKING, Any

from django.db import close_old_connections
from django.dispatch import Signal

from chat_state.process.threads import in_own_thread
from chat_state.process.transactions import open_transactions
from chat_state.stores.records import Turn

if TYPE_CHECKING:
    from chat_state.runtime.channel import Channel


def notify(signal: Signal, channel: "Channel", **arguments: Any) -> None:
    """Call this off the event loop: receivers may use the ORM."""
    signal.send_robust(channel, **arguments)
    if in_own_thread() and not open_transactions():
        close_old_connections()


def notify_turn(signal: Signal, channel: "Channel", turn: Turn, **more: Any) -> None:
    about = {"conversation": turn.conversation.key, "turn_id": turn.id, "attempt": turn.attempt}
    notify(signal, channel, **about, **more)

"""All that surrounds a turn: the transaction check, the signals, and connection clean-up."""

from collections.abc import Callable
from typing import Any

from django.db import close_old_connections
from django.dispatch import Signal

from chat_state.process.threads import in_own_thread
from chat_state.process.transactions import after_commit, open_transactions
from chat_state.runtime.setup import Setup
from chat_state.stores.records import Turn


def may_start() -> bool:
    """Not inside the caller's transaction.

    A rollback would take the handler's rows but leave its turn finished. The handler must also
    see what the caller is about to commit, and wait for none of its locks.
    """
    return not open_transactions()


def put_off(work: Callable[[], object]) -> bool:
    """If no turn may start now, have ``work`` called on commit, and say so."""
    if may_start():
        return False
    after_commit(work)
    return True


def notify(signal: Signal, setup: Setup, **arguments: Any) -> None:
    """Send a signal. Call this off the event loop: receivers may use the ORM."""
    signal.send_robust(setup.sender, **arguments)
    if in_own_thread() and not open_transactions():
        close_old_connections()


def notify_turn(signal: Signal, setup: Setup, turn: Turn, **more: Any) -> None:
    """Send one of the signals about a turn."""
    about = {"conversation": turn.conversation.key, "turn_id": turn.id, "attempt": turn.attempt}
    notify(signal, setup, **about, **more)

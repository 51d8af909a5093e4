"""Keeps automatic resume from taking a turn that its own ``dispatch`` is going to start.

``dispatch`` usually claims its turn in the commit that records it. It cannot inside a transaction,
under a tenant's cap, or behind an overdue turn. Such a turn is left alone for ``GRACE`` seconds,
which costs nothing. A caller that needs longer says so in the store, for all processes to see.
"""

import weakref
from contextlib import suppress

from chat_state.exceptions import StoreUnavailable
from chat_state.process.heartbeat import heartbeat
from chat_state.process.threads import helper_pool
from chat_state.process.transactions import defer_to_commit
from chat_state.runtime.setup import Setup
from chat_state.stores.records import Conversation, Turn

GRACE = 5.0
"""The seconds for which a turn is left to the caller or the task worker that should start it."""
_RENEW_EVERY = 2.0


class Reservation:
    """Marks a conversation's next turn as one that its ``dispatch`` will start.

    The mark lasts until ``dispatch`` has returned and the caller's transaction, if any, has ended.
    """

    def __init__(self, setup: Setup, conversation: Conversation) -> None:
        """Call this in the thread that has the caller's connections."""
        self._setup, self._conversation = setup, conversation
        self._is_dispatching = True

        def commit_hook() -> None:
            """Django has no rollback hook, but it drops this one however the transaction ends."""

        defer_to_commit(commit_hook)
        self._commit_hook = weakref.ref(commit_hook)
        self._renew_later()

    def note_return(self) -> None:
        """Record that ``dispatch`` is returning or raising."""
        self._is_dispatching = False

    def _renew_later(self) -> None:
        heartbeat.after(_RENEW_EVERY, self._renew_if_needed)

    def _renew_if_needed(self) -> None:
        if self._is_dispatching or self._commit_hook():
            helper_pool.start(self._renew)

    def _renew(self) -> None:
        with suppress(StoreUnavailable):
            self._setup.store.set(_key(self._conversation), True, ttl=GRACE)
        self._renew_later()


def is_reserved(setup: Setup, turn: Turn, now: float) -> bool:
    """Whether a caller may be about to start the turn.

    A timer, a retry, or a turn whose worker has died has no caller.
    """
    if turn.status in ("pending", "running") or (turn.ready_at or 0) > turn.queued_at:
        return False
    return now - turn.queued_at < GRACE or bool(setup.store.get(_key(turn.conversation)))


def _key(conversation: Conversation) -> str:
    return f"chat_state:reserved:{conversation.id}"

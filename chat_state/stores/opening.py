"""The usual event comes to an idle conversation, so it can be recorded with no read before it."""

from abc import ABC, abstractmethod
from time import monotonic
from typing import Any, TypeVar

from chat_state.stores.records import Append, Change, Conversation, Head, Opened, Snapshot, Turn

R = TypeVar("R", Head, Turn)

ASSUMED_CLOCK = 1.0
"""Stands for the store's time. The store moves each of the ``TIMES`` on by the difference."""
TIMES = ("ready_at", "lease_until", "queued_at", "started_at", "due_at", "expires_at")
MAX_STATE = 32_768
"""The largest state, in bytes, that comes back with a claim."""


class Opening(ABC):
    """For a ``TurnStorage`` whose server can check an assumption and commit in one round trip."""

    @abstractmethod
    def open(
        self, assumed: Snapshot, change: Change, append: Append | None, *, needs_subscription: bool
    ) -> Opened | Snapshot:
        """Commit a change that adds one turn, or else give the snapshot as it really is.

        It commits if the conversation has no unfinished turn or timer, and the turn's event is
        new. ``append`` may be left undone.
        """


def assume_idle(conversation: Conversation) -> Snapshot:
    """A snapshot to decide on, and then give to ``open``."""
    return Snapshot(conversation, ASSUMED_CLOCK, monotonic(), Head(), True, is_assumed=True)


def times_of(record: Head | Turn) -> dict[str, float]:
    """Those of the ``TIMES`` that it has."""
    named = (name for name in TIMES if name in record._fields)
    return {name: time for name in named if (time := getattr(record, name)) is not None}


def as_stored(record: R, clock: float, **others: Any) -> R:
    """The record as ``open`` has stored it at this time."""
    moved = {name: time - ASSUMED_CLOCK + clock for name, time in times_of(record).items()}
    changes: dict[str, Any] = moved | others
    return record._replace(**changes)

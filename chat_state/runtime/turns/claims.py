"""Takes a conversation's next turn, and first clears away those that are not to run."""

import os
import threading
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import NamedTuple

from chat_state import signals
from chat_state.exceptions import LeaseLost
from chat_state.runtime.lease import lease_length
from chat_state.runtime.payloads import Payload
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import failures, transitions, wrapper
from chat_state.runtime.turns.execution import Claim
from chat_state.runtime.turns.transitions import MAX_DEATHS, LeaseTerms
from chat_state.stores.ids import new_owner
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Conversation, Snapshot, Turn

_DIED = f"The turn's worker died {MAX_DEATHS} times while running it."

# By pid, since a fork may copy it locked.
_quarantines: dict[int, threading.Lock] = {}


def quarantine() -> threading.Lock:
    """Held while a turn on its last life runs, so that it takes no other such turn with it."""
    return _quarantines.setdefault(os.getpid(), threading.Lock())


def lease_terms(setup: Setup) -> LeaseTerms:
    """The lease to ask for in one claim."""
    return LeaseTerms(new_owner(), lease_length(setup.store, setup.rules))


class Blocked(Enum):
    """Why the next turn was not claimed."""

    TOO_EARLY = "a worker was woken for a turn that is not due yet"
    NEEDS_QUARANTINE = "the turn has lost two workers"


class _ClearedAway(NamedTuple):
    announce: Callable[[], None]


def claim_next(
    setup: Setup, conversation: Conversation, only: str | None, *, in_quarantine: bool
) -> Claim | Blocked | None:
    """With ``only``, do nothing unless that turn is next."""
    while True:
        found = setup.turns.transact(conversation, partial(_decide, setup, only, in_quarantine))
        if not isinstance(found, _ClearedAway):
            return found
        found.announce()
        only = None


def _decide(
    setup: Setup, only: str | None, in_quarantine: bool, snapshot: Snapshot
) -> tuple[Claim | Blocked | _ClearedAway | None, Change | None]:
    if (turn := transitions.next_turn(snapshot, setup.rules)) is None:
        turn = transitions.upcoming(snapshot, setup.rules)
        is_early = turn and turn.id == only and turn.status != "running"
        return Blocked.TOO_EARLY if is_early else None, transitions.postpone_due_time(
            snapshot, setup.rules
        )
    if only not in (None, turn.id):
        return None, None
    if turn.status == AWAITS_SUBSCRIPTION and not snapshot.subscribed:
        return _ignored(setup, turn), transitions.forget(snapshot, turn)
    if (lives := transitions.lives_left(turn)) <= 0:
        error, dead = LeaseLost(_DIED), transitions.with_death_counted(turn)
        announce = partial(wrapper.notify_turn, signals.turn_failed, setup, turn, error=error)
        return _ClearedAway(announce), failures.fail(
            setup, snapshot, dead, error, needs_operator=True
        )
    if lives == 1 and not in_quarantine:
        return Blocked.NEEDS_QUARANTINE, None
    writes = transitions.claim(snapshot, setup.rules, turn, lease_terms(setup))
    return Claim.after(snapshot, writes), writes


def _ignored(setup: Setup, turn: Turn) -> _ClearedAway:
    contents, key = setup.turns.contents(turn.id), turn.conversation.key
    event = Payload.for_listing(contents.payload if contents else "", turn.id, key).event
    about = {"conversation": key, "turn_id": turn.id, "event": event}
    return _ClearedAway(partial(wrapper.notify, signals.event_ignored, setup, **about))

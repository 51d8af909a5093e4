"""Takes a conversation's next turn, and first clears away those that are not to run."""

import os
import threading
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import NamedTuple

from chat_state import signals
from chat_state.exceptions import LeaseLost
from chat_state.runtime import actions
from chat_state.runtime.lease import lease_length
from chat_state.runtime.payloads import Payload
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import failures, order, transitions, wrapper
from chat_state.runtime.turns.dependents import payload_of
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

    TOO_EARLY = "it is not due yet"
    NEEDS_QUARANTINE = "it has lost two workers"


class _ClearedAway(NamedTuple):
    announce: Callable[[], None] = lambda: None


Ruling = tuple[Claim | Blocked | _ClearedAway | None, Change | None]


def claim_next(
    setup: Setup, conversation: Conversation, only: str, *, in_quarantine: bool
) -> Claim | Blocked | None:
    """If ``only`` names a turn, do nothing unless that is the next."""
    while True:
        found = setup.turns.transact(conversation, partial(_decide, setup, only, in_quarantine))
        if not isinstance(found, _ClearedAway):
            return found
        found.announce()
        only = ""


def _decide(setup: Setup, only: str, in_quarantine: bool, snapshot: Snapshot) -> Ruling:
    rules = setup.rules
    if (turn := order.next_turn(snapshot, rules)) is None:
        turn = order.upcoming(snapshot, rules)
        is_early = turn and turn.status != "running"
        return Blocked.TOO_EARLY if is_early else None, transitions.note_times(snapshot, rules)
    # A timer can fall due between a wake and its answer, and has then had no wake of its own.
    if only not in ("", turn.id) and turn.status != "pending":
        return None, None
    if turn.status == "pending":
        return _fire(setup, snapshot, turn)
    if turn.status == AWAITS_SUBSCRIPTION and not snapshot.subscribed:
        return _ignore(setup, snapshot, turn)
    if rules.debounce and order.is_fresh_message(turn):
        return _claim_burst(setup, snapshot, turn, rules.debounce)
    counted = transitions.with_death_counted(turn)
    if counted.deaths >= MAX_DEATHS:
        error = LeaseLost(_DIED)
        payload = payload_of(setup.turns, turn)
        about = {"error": error, "event": payload and payload.event}
        announce = partial(wrapper.notify_turn, signals.turn_failed, setup, turn, **about)
        return _ClearedAway(announce), failures.fail(
            setup, snapshot, counted, error, needs_operator=True
        )
    if counted.deaths == MAX_DEATHS - 1 and not in_quarantine:
        return Blocked.NEEDS_QUARANTINE, None
    return _claimed(snapshot, transitions.claim(snapshot, rules, turn, lease_terms(setup)))


def _claimed(snapshot: Snapshot, writes: Change) -> Ruling:
    return Claim.after(snapshot, writes), writes


def _claim_burst(setup: Setup, snapshot: Snapshot, front: Turn, debounce: float) -> Ruling:
    behind = (
        setup.turns.unfinished(front.conversation, order.MAX_BURST)
        if snapshot.head.waiting > 1
        else []
    )
    burst = order.burst([front, *behind[1:]], debounce)
    if burst.ready_at > snapshot.clock:
        return Blocked.TOO_EARLY, transitions.await_burst(snapshot, setup.rules, burst)
    return _claimed(
        snapshot, transitions.claim_burst(snapshot, setup.rules, burst, lease_terms(setup))
    )


def _fire(setup: Setup, snapshot: Snapshot, timer: Turn) -> Ruling:
    contents, decided = setup.turns.contents(timer.id), None
    payload = (contents and contents.payload) or "{}"
    if timer.kind == "timeout":
        action_id = getattr(Payload.for_listing(payload, timer.id, "?").event, "id", "")
        action = actions.open_action(setup.turns.load(timer.conversation, action_id=action_id))
        if action is None:
            return _ClearedAway(), transitions.forget(snapshot, timer)
        decided = actions.decided(action, snapshot.now(), setup.rules.action_retention)
    return _claimed(
        snapshot,
        transitions.fire(snapshot, setup.rules, timer, payload, lease_terms(setup), decided),
    )


def _ignore(setup: Setup, snapshot: Snapshot, turn: Turn) -> Ruling:
    payload = payload_of(setup.turns, turn)
    about = {
        "conversation": turn.conversation.key,
        "turn_id": turn.id,
        "event": payload and payload.event,
    }
    announce = partial(wrapper.notify, signals.event_ignored, setup, **about)
    return _ClearedAway(announce), transitions.forget(snapshot, turn)

"""Which turn of a conversation runs next, and when. Nothing here does any I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from chat_state.runtime.config import Rules
from chat_state.stores.records import Head, Snapshot, Turn

MAX_BURST = 50
# In units of ``debounce``, so that someone who never pauses is still answered.
_LONGEST_BURST = 5


def is_dead(turn: Turn, clock: float) -> bool:
    """Whether it is running on a lease that has ended."""
    return turn.lease_until is not None and turn.lease_until <= clock


def is_fresh_message(turn: Turn) -> bool:
    """Whether it is a message that no handler has seen."""
    return turn.kind == "message" and turn.attempt == 0


def due_at(turn: Turn, clock: float) -> float:
    """From when the turn may be claimed, once no other turn is in its way."""
    if turn.lease_until is not None:
        return turn.lease_until
    # A turn that was never put off is due even for a worker whose clock is behind.
    ready_at = turn.ready_at or 0
    return ready_at if ready_at > turn.queued_at else min(clock, turn.queued_at)


def upcoming(snapshot: Snapshot, rules: Rules) -> Turn | None:
    """The turn to claim next, now or later."""
    front, soonest, clock = snapshot.front, snapshot.soonest, snapshot.clock
    if rules.mode == "parallel":
        turns = filter(None, (front, soonest))
        return min(turns, key=lambda turn: max(clock, due_at(turn, clock)), default=None)
    # A timer joins no queue. It goes before the messages that came after its time.
    timer = soonest if soonest and soonest.status == "pending" else None
    if timer and (not front or (front.attempt == 0 and (timer.ready_at or 0) <= front.queued_at)):
        return timer
    return front


def next_turn(snapshot: Snapshot, rules: Rules) -> Turn | None:
    """The turn that anyone may claim now."""
    turn = upcoming(snapshot, rules)
    return turn if turn and due_at(turn, snapshot.clock) <= snapshot.clock else None


def needs_wake(head: Head, at: float, now: float, horizon: float) -> bool:
    """Whether a delivery that can wait for ``horizon`` seconds should be told of this later time.

    Not if it will wake a worker sooner anyway: that one asks for the next wake itself.
    """
    return at - now <= horizon and not now < (head.woken_for or 0) <= at


class Burst(NamedTuple):
    """Waiting messages that are to be one turn."""

    turns: list[Turn]
    ready_at: float


def burst(queue: Sequence[Turn], debounce: float) -> Burst:
    """The front of the queue, which is a fresh message, and its actor's that follow it directly."""
    turns, size = [queue[0]], queue[0].message_count
    for turn in queue[1:]:
        if not (is_fresh_message(turn) and turn.is_by_author_of(queue[0])):
            break
        if size + turn.message_count > MAX_BURST:
            return Burst(turns, 0)
        turns.append(turn)
        size += turn.message_count
    quiet, latest = turns[-1].queued_at + debounce, turns[0].queued_at + _LONGEST_BURST * debounce
    return Burst(turns, 0 if size >= MAX_BURST else min(quiet, latest))

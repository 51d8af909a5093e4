"""What the concurrency mode makes of a message that arrives while other turns are unfinished."""

from chat_state.runtime.config import Rules
from chat_state.runtime.turns import order
from chat_state.runtime.turns.dependents import dependents_of
from chat_state.runtime.turns.transitions import Arrival
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Snapshot, Turn
from chat_state.stores.storage import TurnStorage


def rival(snapshot: Snapshot, rules: Rules) -> Turn | None:
    """The turn for whose sake drop mode would drop a message."""
    front = snapshot.front
    return (
        front
        if rules.mode == "drop" and front and not order.is_dead(front, snapshot.clock)
        else None
    )


def with_effects(
    turns: TurnStorage, snapshot: Snapshot, rules: Rules, arrival: Arrival, *, forced: bool
) -> Arrival:
    """The arrival, with what it does to the turn at the front."""
    turn, front = arrival.turn, snapshot.front
    # A decided click must run, and so must an apology.
    if turn.kind != "message" or front is None or front.kind not in ("message", "timer"):
        return arrival
    if (
        rules.debounce
        and order.is_fresh_message(front)
        and snapshot.head.waiting + 1 >= order.MAX_BURST
    ):
        return arrival._replace(hurried=front if front.ready_at else None)
    if turn.status == AWAITS_SUBSCRIPTION:  # It may yet be ignored, so it must end no turn.
        return arrival
    if forced and rival(snapshot, rules):
        return arrival._replace(superseded=[front, *dependents_of(turns, [front])])
    if rules.mode == "interrupt" and arrival.payload and _may_interrupt(turn, front):
        queue = turns.unfinished(turn.conversation) if snapshot.head.waiting else []
        theirs = (
            each for each in queue if each.status == "waiting" and each.is_by_author_of(front)
        )
        return arrival._replace(
            interrupted=front, heir=next(filter(order.is_fresh_message, theirs), None)
        )
    return arrival


def _may_interrupt(turn: Turn, front: Turn) -> bool:
    """A full burst is left to run, so that someone who never stops writing is still answered."""
    is_theirs = front.kind == "message" and turn.is_by_author_of(front)
    return is_theirs and front.status == "running" and front.message_count < order.MAX_BURST

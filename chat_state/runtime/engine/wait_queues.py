"""Wakes the parked turns that wait for a service, for their tenant's cap, or as suspects.

A parked turn is not due, so it costs the store nothing until it is woken from its wait queue.
"""

import random
from collections.abc import Iterable, Sequence

from chat_state.runtime.engine import slots, transitions
from chat_state.runtime.engine.suspects import GROUPS, is_suspect, suspects
from chat_state.runtime.setup import Setup
from chat_state.stores.records import Change, Snapshot, Turn

# In an outage, this many turns of a channel retry on their own schedule. Any more are parked.
_MOST_TRYING = 16
# Each success wakes this many parked turns, so the pace doubles with each round of turns.
_WOKEN_BY_EACH = 2
_PAGE = 64
_MOST_WOKEN = 1000


def is_outage_crowded(setup: Setup, service: str) -> bool:
    return (
        len(setup.turns.in_wait_queue(setup.scope.outage_queue(service), _MOST_TRYING))
        == _MOST_TRYING
    )


def take_slot(setup: Setup, snapshot: Snapshot, turn: Turn, runs_as: Turn) -> bool:
    cap = setup.rules.max_running_per_tenant
    return not cap or slots.take(setup, snapshot, turn, runs_as)


def fill_slots(setup: Setup, tenant_ref: str) -> list[Turn]:
    """Wake the parked turns for which the tenant has free slots.

    Returns the turns that need a worker: those, and the slots' overdue holders.
    """
    if not setup.rules.max_running_per_tenant:  # A deploy has removed the cap.
        return _wake(setup, setup.turns.in_wait_queue(tenant_ref, _MOST_WOKEN))
    turns = slots.hand_out(setup, tenant_ref)
    woken = _wake(setup, (turn for turn in turns if turn.parked_from is not None))
    overdue = [turn for turn in turns if turn.parked_from is None]
    has_freed = sum(_release_unless_next(setup, turn) for turn in overdue)
    return overdue + woken + (fill_slots(setup, tenant_ref) if has_freed else [])


def _release_unless_next(setup: Setup, holder: Turn) -> bool:
    """Put a dead turn back to waiting if another comes before it, which may need its slot."""

    def decide(snapshot: Snapshot) -> tuple[bool, Change | None]:
        turn, upcoming = snapshot.turn, setup.rules.mode.upcoming(snapshot)
        is_behind = upcoming and upcoming.id != holder.id
        if not (turn and turn.has_lost_worker(snapshot.clock) and is_behind):
            return False, None
        return True, transitions.release(snapshot, transitions.with_death_counted(turn))

    return setup.turns.transact(holder.conversation, decide, holder.id)


def next_suspects(setup: Setup) -> list[Turn]:
    """Wake one group of suspects and return it, unless this process is running a suspect."""
    for group in range(0 if suspects.is_any_running() else GROUPS):
        if waiting := setup.turns.in_wait_queue(setup.scope.suspects_queue(group), _MOST_WOKEN):
            return _wake(setup, waiting)
    return []


def after_outage(setup: Setup, service: str) -> list[Turn]:
    """Wake two parked turns, since a turn has reached the service again.

    The oldest go first, unless they must still pause and others need not.
    """
    now = setup.store.now()
    parked = sorted(_parked(setup, service), key=lambda turn: max(now, turn.parked_from or 0))
    return _wake(setup, parked[:_WOKEN_BY_EACH])


def wake_parked(setups: Sequence[Setup]) -> bool:
    """Wake the turns whose wake-up was lost, and two that test whether an outage has ended.

    Gives whether these channels, which share a store, have any parked turn.
    """
    turns, by_scope = setups[0].turns, {setup.scope.id: setup for setup in setups}
    firsts = turns.first_of_each_wait_queue()
    ours = [(by_scope[t.conversation.scope], t) for t in firsts if t.conversation.scope in by_scope]
    for setup, first in ours:
        if first.awaits_outage:
            _probe(setup, first)
        elif first.wait_queue == first.tenant_ref:
            fill_slots(setup, first.wait_queue)
    for setup in {setup.name: setup for setup, first in ours if is_suspect(first)}.values():
        next_suspects(setup)
    return bool(ours)


def _probe(setup: Setup, first: Turn) -> list[Turn]:
    """Wake two parked turns, to test whether an outage has ended.

    One is the oldest. The other is random, in case the oldest fails for a reason of its own.
    """
    now = setup.store.now()
    # Pick the arrival time log-uniformly, so that a crowd that came in one second is not missed.
    since = first.arrival + (max(now - first.arrival, 0) + 1) ** random.random() - 1
    front, later = (
        [turn for turn in _parked(setup, first.service, start) if (turn.parked_from or 0) <= now]
        for start in (0, since)
    )
    others = later or front[1:]
    return _wake(setup, front[:1] + random.sample(others, min(len(others), 1)))


def _parked(setup: Setup, service: str, since: float = 0) -> list[Turn]:
    page = setup.turns.in_wait_queue(setup.scope.outage_queue(service), _PAGE, since)
    return [turn for turn in page if turn.parked_from is not None]


def _wake(setup: Setup, turns: Iterable[Turn]) -> list[Turn]:
    def decide(snapshot: Snapshot) -> tuple[Turn | None, Change | None]:
        if not (turn := snapshot.turn) or turn.parked_from is None:
            return None, None
        writes = transitions.wake_parked(snapshot, setup.rules, turn)
        return writes.saved[0], writes

    woken = (setup.turns.transact(turn.conversation, decide, turn.id) for turn in turns)
    return [*filter(None, woken)]

"""The turns that wait for a service, for their tenant's cap or as suspects, and who is called when.

A parked turn is not due, so it costs the store nothing until it is called from its line.
"""

import random
from collections.abc import Iterable, Sequence

from chat_state.runtime.engine import transitions
from chat_state.runtime.engine.places import Places
from chat_state.runtime.engine.suspects import GROUPS, is_suspect, suspects
from chat_state.runtime.setup import Setup
from chat_state.stores.records import Change, Snapshot, Turn

# So many turns of a channel try a service again by their own pauses. Any more are parked.
_MOST_TRYING = 16
# Each turn that gets through calls so many, so the pace doubles with each round of turns.
_CALLED_BY_EACH = 2
_PAGE = 64
_MOST_CALLED = 1000


def is_outage_crowded(setup: Setup, service: str) -> bool:
    return len(setup.turns.in_line(setup.scope.outage_line(service), _MOST_TRYING)) == _MOST_TRYING


def take_place(setup: Setup, snapshot: Snapshot, turn: Turn, runs_as: Turn) -> bool:
    cap = setup.rules.max_running_per_tenant
    return not cap or Places(setup, turn.tenant_ref, cap, snapshot.clock).take(turn, runs_as)


def fill_places(setup: Setup, tenant_ref: str) -> list[Turn]:
    """Call those for whom the tenant has room. Returns the turns that it called."""
    if cap := setup.rules.max_running_per_tenant:
        return _call(setup, Places(setup, tenant_ref, cap, setup.store.now()).hand_out())
    return _call(
        setup, setup.turns.in_line(tenant_ref, _MOST_CALLED)
    )  # A deploy has removed the cap.


def next_suspects(setup: Setup) -> list[Turn]:
    """Call one group of suspects, unless this process is running one."""
    for group in range(0 if suspects.is_any_running() else GROUPS):
        if waiting := setup.turns.in_line(setup.scope.suspects_line(group), _MOST_CALLED):
            return _call(setup, waiting)
    return []


def after_outage(setup: Setup, service: str) -> list[Turn]:
    """A turn has got through. The oldest are called, unless they must pause and others need not."""
    now = setup.store.now()
    parked = sorted(_parked(setup, service), key=lambda turn: max(now, turn.parked_from or 0))
    return _call(setup, parked[:_CALLED_BY_EACH])


def tend(setups: Sequence[Setup]) -> bool:
    """Whether these channels of one store have any line. It makes up for calls that were lost, and
    lets two turns find out whether their outage has ended. Those that it calls are then due.
    """
    turns, by_scope = setups[0].turns, {setup.scope.id: setup for setup in setups}
    firsts = [first for line in list(turns.lines()) for first in turns.in_line(line, 1)]
    ours = [(by_scope[t.conversation.scope], t) for t in firsts if t.conversation.scope in by_scope]
    for setup, first in ours:
        if first.awaits_outage:
            _probe(setup, first)
        elif first.line == first.tenant_ref:
            fill_places(setup, first.line)
    for setup in {setup.name: setup for setup, first in ours if is_suspect(first)}.values():
        next_suspects(setup)
    return bool(ours)


def _probe(setup: Setup, first: Turn) -> list[Turn]:
    """The oldest, and one by chance, in case the oldest fails for a reason of its own."""
    now = setup.store.now()
    # Pick the arrival time log-uniformly, so that a crowd that came in one second is not missed.
    since = first.arrival + (max(now - first.arrival, 0) + 1) ** random.random() - 1
    front, later = (
        [turn for turn in _parked(setup, first.service, start) if (turn.parked_from or 0) <= now]
        for start in (0, since)
    )
    others = later or front[1:]
    return _call(setup, front[:1] + random.sample(others, min(len(others), 1)))


def _parked(setup: Setup, service: str, since: float = 0) -> list[Turn]:
    page = setup.turns.in_line(setup.scope.outage_line(service), _PAGE, since)
    return [turn for turn in page if turn.parked_from is not None]


def _call(setup: Setup, turns: Iterable[Turn]) -> list[Turn]:
    def decide(snapshot: Snapshot) -> tuple[Turn | None, Change | None]:
        if not (turn := snapshot.turn) or turn.parked_from is None:
            return None, None
        writes = transitions.call_from_line(snapshot, setup.rules, turn)
        return writes.saved[0], writes

    called = (setup.turns.transact(turn.conversation, decide, turn.id) for turn in turns)
    return [*filter(None, called)]

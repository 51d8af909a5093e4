"""``max_running_per_tenant``: which turns have one of a tenant's slots.

One record lists a tenant's slots, and changes by compare-and-swap. A slot lasts as long as its
turn's lease, so it needs no renewal, and a process that is killed frees it.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

from chat_state.process.batching import Batcher, may_batch
from chat_state.process.threads import per_process
from chat_state.runtime.effects import OnFirstUse
from chat_state.runtime.effects.lease import lease_length
from chat_state.runtime.setup import Setup
from chat_state.stores import damage
from chat_state.stores.codec import decode, dump
from chat_state.stores.ids import digest
from chat_state.stores.records import TenantSlots, Turn

T = TypeVar("T")

_MOST_CHANGES = 256


class Slot(NamedTuple):
    """A turn's permit to run under its tenant's cap. It is taken before the turn is claimed."""

    attempts: int
    """The turn's number of attempts before that claim."""
    claim_by: float
    runs_as: str
    """The ids of the turns that the claim may start. In a burst, that is the newest message, on
    which rival workers can differ."""


Holders = dict[str, Slot]


class _Slots:
    """A tenant's slots as they were read, and the changes made to them since."""

    def __init__(self, setup: Setup, tenant_ref: str, listed: Holders, now: float) -> None:
        self._setup, self._tenant_ref, self._now = setup, tenant_ref, now
        self._cap = setup.rules.max_running_per_tenant or 0
        ids = {*listed, *(id_ for slot in listed.values() for id_ in slot.runs_as.split())}
        turns = {turn.id: turn for turn in setup.turns.find([*ids])}
        self.holders = {
            id_: slot for id_, slot in listed.items() if _is_held(id_, slot, turns, now)
        }
        self._still_parked = [
            t for t in turns.values() if t.id in self.holders and t.wait_queue == tenant_ref
        ]
        """The turns that have a slot, but are still in the wait queue."""
        self._room = self._cap - len(self.holders) + len(self._still_parked)
        """How many turns at the front of the wait queue have a slot, or could get one."""

    def take(self, turn: Turn, runs_as: Turn) -> bool:
        holders = self.holders
        if turn.id not in holders:
            earlier = [each for each in self._next() if each.arrival < turn.arrival]
            if len(holders) + len(earlier) >= self._cap:
                return False
        rivals = holders[turn.id].runs_as.split() if turn.id in holders else []
        holders[turn.id] = self._slot(turn, {*rivals, runs_as.id})
        return True

    def hand_out(self) -> list[Turn]:
        chosen = self._next()
        self.holders |= {turn.id: self._slot(turn, {turn.id}) for turn in chosen}
        to_wake, self._still_parked = self._still_parked + chosen, []
        return to_wake

    def _slot(self, turn: Turn, runs_as: set[str]) -> Slot:
        claim_by = self._now + lease_length(self._setup)
        return Slot(turn.attempt, claim_by, " ".join(sorted(runs_as)))

    def _next(self) -> list[Turn]:
        """The first turns in the wait queue that have no slot, one for each free slot."""
        if (free := self._cap - len(self.holders)) <= 0:
            return []
        return [turn for turn in self._wait_queue if turn.id not in self.holders][:free]

    @OnFirstUse
    def _wait_queue(self) -> list[Turn]:
        return self._setup.turns.in_wait_queue(self._tenant_ref, self._room)


class _Request(NamedTuple):
    setup: Setup
    tenant_ref: str
    now: float
    decide: Callable[[_Slots], Any]


def take(setup: Setup, turn: Turn, runs_as: Turn, now: float) -> bool:
    """Take a slot for the turn. False if none is free, or all are owed to earlier turns."""
    return _change(setup, turn.tenant_ref, now, lambda slots: slots.take(turn, runs_as))


def hand_out(setup: Setup, tenant_ref: str) -> list[Turn]:
    """Give the free slots to the first turns in the wait queue. Return the turns to wake."""
    return _change(setup, tenant_ref, setup.store.now(), _Slots.hand_out)


def _change(setup: Setup, tenant_ref: str, now: float, decide: Callable[[_Slots], T]) -> T:
    """Make one change.

    A loop's greenlets share one compare-and-swap. If each had its own, all but one would fail and
    start again, so the work would grow with the square of their number.
    """
    request = _Request(setup, tenant_ref, now, decide)
    if not may_batch():
        return cast(T, _swap([request])[0])
    batchers = per_process(setup, "slots", WeakValueDictionary[str, Batcher[_Request, Any]])
    return cast(T, batchers.setdefault(tenant_ref, Batcher(_swap, _MOST_CHANGES)).call(request))


def _swap(requests: list[_Request]) -> list[Any]:
    """Make these changes to one tenant's slots in one commit, and return each one's result."""
    # The store's clock has reached the latest of their times.
    setup, tenant_ref, now, _ = max(requests, key=attrgetter("now"))
    storage, id_ = setup.storage.slots, digest(setup.scope.id, "slots", tenant_ref)
    # When the record expires, no turn that has one of its slots can still be running.
    ttl = 2 * (lease_length(setup) + setup.rules.turn_timeout)
    # No lock is taken: a process that froze while it held one would hold up the whole tenant.
    while True:
        stored = storage.get(id_)
        slots = _Slots(setup, tenant_ref, _listed(stored), now)
        results = [request.decide(slots) for request in requests]
        value = dump(slots.holders) if slots.holders else ""
        if value == (stored.holders if stored else "") or storage.swap(id_, stored, value, ttl):
            return results


def _is_held(turn_id: str, slot: Slot, turns: Mapping[str, Turn], now: float) -> bool:
    """Until its turn is claimed, a slot lasts to ``claim_by``. Then it lasts as the lease does."""
    turn = turns.get(turn_id)
    if turn and turn.attempt == slot.attempts and turn.position is not None:
        return slot.claim_by > now
    started = filter(None, map(turns.get, slot.runs_as.split()))
    return any((each.lease_until or 0) > now for each in started)


def _listed(stored: TenantSlots | None) -> Holders:
    """The slots that a stored record lists.

    A damaged record lists none, and is replaced. The cap holds again once its turns have ended.
    """
    with damage.passing_over("The record of a tenant's slots"):
        listed = decode(stored.holders) if stored else {}
        return {id_: Slot(int(n), float(at), str(ids)) for id_, (n, at, ids) in listed.items()}
    return {}

"""``max_running_per_tenant``: which turns have one of a tenant's slots.

One record lists a tenant's slots, and changes by compare-and-swap. A slot lasts as long as its
turn's lease, so it needs no renewal, and a process that is killed frees it.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from chat_state.runtime.effects.lease import lease_length
from chat_state.runtime.setup import Setup
from chat_state.stores import damage
from chat_state.stores.codec import decode, dump
from chat_state.stores.ids import digest
from chat_state.stores.records import TenantSlots, Turn

T = TypeVar("T")


class Slot(NamedTuple):
    """A turn's permit to run under its tenant's cap. It is taken before the turn is claimed."""

    attempts: int
    """The turn's number of attempts before that claim."""
    claim_by: float
    runs_as: str
    """The ids of the turns that the claim may start. In a burst, that is the newest message, on
    which rival workers can differ."""


Holders = dict[str, Slot]


class Slots:
    def __init__(self, setup: Setup, tenant_ref: str, cap: int, now: float) -> None:
        self._setup, self._tenant_ref, self._cap, self._now = setup, tenant_ref, cap, now
        self._id = digest(setup.scope.id, "slots", tenant_ref)
        self._still_parked: list[Turn] = []
        """The turns that have a slot, but are still in the wait queue."""

    def take(self, turn: Turn, runs_as: Turn) -> bool:
        """Take a slot for the turn. False if none is free, or all are owed to earlier turns."""

        def decide(holders: Holders) -> bool:
            if turn.id not in holders:
                earlier = [each for each in self._next(holders) if each.arrival < turn.arrival]
                if len(holders) + len(earlier) >= self._cap:
                    return False
            rivals = holders[turn.id].runs_as.split() if turn.id in holders else []
            holders[turn.id] = self._slot(turn, {*rivals, runs_as.id})
            return True

        return self._change(decide)

    def hand_out(self) -> list[Turn]:
        """Give the free slots to the first turns in the wait queue. Return the turns to wake."""

        def decide(holders: Holders) -> list[Turn]:
            chosen = self._next(holders)
            holders |= {turn.id: self._slot(turn, {turn.id}) for turn in chosen}
            return self._still_parked + chosen

        return self._change(decide)

    def _slot(self, turn: Turn, runs_as: set[str]) -> Slot:
        claim_by = self._now + lease_length(self._setup)
        return Slot(turn.attempt, claim_by, " ".join(sorted(runs_as)))

    def _next(self, holders: Holders) -> list[Turn]:
        """The first turns in the wait queue that have no slot, one for each free slot."""
        if (free := self._cap - len(holders)) <= 0:
            return []
        wait_queue = self._setup.turns.in_wait_queue(
            self._tenant_ref, free + len(self._still_parked)
        )
        return [turn for turn in wait_queue if turn.id not in holders][:free]

    def _change(self, decide: Callable[[Holders], T]) -> T:
        storage, rules = self._setup.storage.slots, self._setup.rules
        # When the record expires, no turn that has one of its slots can still be running.
        ttl = 2 * (lease_length(self._setup) + rules.turn_timeout)
        while True:
            stored = storage.get(self._id)
            result = decide(holders := self._still_held(_listed(stored)))
            value = dump(holders) if holders else ""
            if value == (stored.holders if stored else "") or storage.swap(
                self._id, stored, value, ttl
            ):
                return result

    def _still_held(self, listed: Holders) -> Holders:
        ids = {*listed, *(id_ for slot in listed.values() for id_ in slot.runs_as.split())}
        turns = {turn.id: turn for turn in self._setup.turns.find([*ids])}

        def is_held(turn: Turn | None, slot: Slot) -> bool:
            if turn and turn.attempt == slot.attempts and turn.position is not None:
                return slot.claim_by > self._now
            started = filter(None, map(turns.get, slot.runs_as.split()))
            return any((each.lease_until or 0) > self._now for each in started)

        held = {id_: slot for id_, slot in listed.items() if is_held(turns.get(id_), slot)}
        self._still_parked = [
            t for t in turns.values() if t.id in held and t.wait_queue == self._tenant_ref
        ]
        return held


def _listed(stored: TenantSlots | None) -> Holders:
    """The slots that a stored record lists.

    A damaged record lists none, and is replaced. The cap holds again once its turns have ended.
    """
    with damage.passing_over("The record of a tenant's slots"):
        listed = decode(stored.holders) if stored else {}
        return {id_: Slot(int(n), float(at), str(ids)) for id_, (n, at, ids) in listed.items()}
    return {}

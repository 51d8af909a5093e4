"""``max_running_per_tenant``: which turns have one of a tenant's slots.

One record lists a tenant's slots, and changes by compare-and-swap. A slot is held for as long as
its turn is running, or a claim of it could still commit. A lease that has ended frees none, since a
slow renewal may yet extend it. Such a turn is woken instead, and runs again in the same slot.
"""

from collections.abc import Callable
from functools import partial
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
from chat_state.stores.records import Snapshot, TenantSlots, Turn

T = TypeVar("T")

_MOST_CHANGES = 256
# The last turn to end deletes the record. One that a killed process leaves is kept for this long.
_KEPT_UNCHANGED = 30 * 24 * 3600


class Slot(NamedTuple):
    """A turn's permit to run under its tenant's cap. It is taken before the turn is claimed."""

    attempts: int
    """The turn's number of attempts before that claim."""
    claim_by: float
    """Until when the slot is kept for the turn, even if no claim is under way. After that, a
    holder with no live lease is woken again."""
    runs_as: list[str]
    """The ids of the turns that a claim may start. In a burst, that is the newest message, on
    which rival workers can differ."""
    versions: list[str]
    """The versions of the conversation's head that claims have read. A claim can commit only while
    the head has the version that it read."""

    def awaits_claim_of(self, turn: Turn | None) -> bool:
        return bool(turn and turn.attempt == self.attempts and turn.position is not None)

    def joined(self, other: "Slot") -> "Slot":
        """One slot for two claims of a turn, either of which may be the one that commits."""
        return Slot(
            max(self.attempts, other.attempts),
            max(self.claim_by, other.claim_by),
            sorted({*self.runs_as, *other.runs_as}),
            sorted({*self.versions, *other.versions}),
        )


Holders = dict[str, Slot]


class _Slots:
    """A tenant's slots as they were read, and the changes made to them since."""

    def __init__(self, setup: Setup, tenant_ref: str, listed: Holders, now: float) -> None:
        self._setup, self._tenant_ref, self._now = setup, tenant_ref, now
        self._cap = setup.rules.max_running_per_tenant or 0
        self._claim_by = now + lease_length(setup)
        # `find` reads page by page. A burst's first message comes before its newest, so a burst
        # that is claimed between two pages is seen as waiting or as running.
        ids = [*listed, *(id_ for slot in listed.values() for id_ in slot.runs_as)]
        self._turns = {turn.id: turn for turn in setup.turns.find([*dict.fromkeys(ids)])}
        self.holders = {id_: slot for id_, slot in listed.items() if self._is_held(id_, slot)}
        self._still_parked = [
            t for t in self._turns.values() if t.id in self.holders and t.wait_queue == tenant_ref
        ]
        """The turns that have a slot, but are still in the wait queue."""
        self._room = self._cap - len(self.holders) + len(self._still_parked)
        """How many turns at the front of the wait queue have a slot, or could get one."""

    def take(self, snapshot: Snapshot, turn: Turn, runs_as: Turn) -> bool:
        holders, id_ = self.holders, turn.id
        slot = Slot(turn.attempt, self._claim_by, [runs_as.id], [snapshot.head.version])
        if turn.status == "running" and turn.id == runs_as.id:
            # It has lost its worker. Its slot may be listed under its burst's first message.
            id_ = next((key for key, each in holders.items() if turn.id in each.runs_as), id_)
            # This awaits no claim, so the slot is free if the turn is put back to waiting.
            slot = slot._replace(attempts=0)
        if id_ in holders:
            holders[id_] = holders[id_].joined(slot)
        elif len(holders) + sum(each.arrival < turn.arrival for each in self._next()) < self._cap:
            holders[id_] = slot
        return id_ in holders

    def hand_out(self) -> list[Turn]:
        chosen = self._next()
        self.holders |= {t.id: Slot(t.attempt, self._claim_by, [t.id], []) for t in chosen}
        to_wake, self._still_parked = self._still_parked + chosen, []
        return to_wake + self._extend_overdue()

    def _is_held(self, turn_id: str, slot: Slot) -> bool:
        if self._running_in(slot):
            return True
        if not slot.awaits_claim_of(self._turns.get(turn_id)):
            return False
        if slot.claim_by > self._now:
            return True
        # A slow claim may yet commit, or may have done so since the turns were read.
        later = self._setup.turns.load(self._turns[turn_id].conversation, turn_id)
        return later.head.version in slot.versions or not slot.awaits_claim_of(later.turn)

    def _running_in(self, slot: Slot) -> Turn | None:
        turns = filter(None, map(self._turns.get, slot.runs_as))
        return next((turn for turn in turns if turn.status == "running"), None)

    def _extend_overdue(self) -> list[Turn]:
        """If others wait, move ``claim_by`` on for holders with no live lease, and return those."""
        late = (id_ for id_, slot in self.holders.items() if slot.claim_by <= self._now)
        turns = {id_: self._running_in(self.holders[id_]) or self._turns.get(id_) for id_ in late}
        overdue = {id_: t for id_, t in turns.items() if t and (t.lease_until or 0) <= self._now}
        if not (overdue and self._setup.turns.in_wait_queue(self._tenant_ref, 1)):
            return []
        for id_ in overdue:
            self.holders[id_] = self.holders[id_]._replace(claim_by=self._claim_by)
        return [*overdue.values()]

    def _next(self) -> list[Turn]:
        """The first turns in the wait queue that have no slot, one for each free slot."""
        if (free := self._cap - len(self.holders)) <= 0:
            return []
        return [turn for turn in self._wait_queue if turn.id not in self.holders][:free]

    @OnFirstUse
    def _wait_queue(self) -> list[Turn]:
        return self._setup.turns.in_wait_queue(self._tenant_ref, self._room)


class _Request(NamedTuple):
    now: float
    decide: Callable[[_Slots], Any]


def take(setup: Setup, snapshot: Snapshot, turn: Turn, runs_as: Turn) -> bool:
    """Take a slot for a claim on ``snapshot``. False if all are held, or owed to earlier turns."""
    decide = partial(_Slots.take, snapshot=snapshot, turn=turn, runs_as=runs_as)
    return _change(setup, turn.tenant_ref, snapshot.clock, decide)


def hand_out(setup: Setup, tenant_ref: str) -> list[Turn]:
    """Give the free slots to the first turns in the wait queue.

    Returns the turns to wake: those, and the holders whose worker has died or is very slow.
    """
    return _change(setup, tenant_ref, setup.store.now(), _Slots.hand_out)


def _change(setup: Setup, tenant_ref: str, now: float, decide: Callable[[_Slots], T]) -> T:
    """Make one change.

    A loop's greenlets share one compare-and-swap. If each had its own, all but one would fail and
    start again, so the work would grow with the square of their number.
    """
    request, swap = _Request(now, decide), partial(_swap, setup, tenant_ref)
    if not may_batch():
        return cast(T, swap([request])[0])
    batchers = per_process(setup, "slots", WeakValueDictionary[str, Batcher[_Request, Any]])
    if (batcher := batchers.get(tenant_ref)) is None:
        batcher = batchers[tenant_ref] = Batcher(swap, _MOST_CHANGES)
    return cast(T, batcher.call(request))


def _swap(setup: Setup, tenant_ref: str, requests: list[_Request]) -> list[Any]:
    """Make these changes to one tenant's slots in one commit, and return each one's result."""
    # The store's clock has reached the latest of their times.
    now = max(request.now for request in requests)
    storage, id_ = setup.storage.slots, digest(setup.scope.id, "slots", tenant_ref)
    ttl = _KEPT_UNCHANGED + setup.rules.turn_timeout
    while True:
        stored = storage.get(id_)
        slots = _Slots(setup, tenant_ref, _listed(stored), now)
        results = [request.decide(slots) for request in requests]
        value = dump(slots.holders) if slots.holders else ""
        if value == (stored.holders if stored else "") or storage.swap(id_, stored, value, ttl):
            return results


def _listed(stored: TenantSlots | None) -> Holders:
    """The slots that a stored record lists.

    A damaged record lists none, and is replaced. The cap holds again once its turns have ended.
    """
    with damage.passing_over("The record of a tenant's slots"):
        listed = decode(stored.holders) if stored else {}
        return {
            id_: Slot(int(n), float(at), [*map(str, ids)], [*map(str, versions)])
            for id_, (n, at, ids, versions) in listed.items()
        }
    return {}

"""``max_running_per_tenant``: which turns have one of a tenant's slots.

One record lists a tenant's slots, and changes by compare-and-swap. A slot is held until its turn
stops running, so it needs no renewal. Time alone frees none, since a slow claim or renewal may yet
commit. An overdue slot is revoked instead, by a commit that shuts those out.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

from chat_state.process.batching import Batcher, may_batch
from chat_state.process.threads import per_process
from chat_state.runtime.effects import OnFirstUse
from chat_state.runtime.effects.lease import lease_length
from chat_state.runtime.engine import transitions
from chat_state.runtime.setup import Setup
from chat_state.stores import damage
from chat_state.stores.codec import decode, dump
from chat_state.stores.ids import digest
from chat_state.stores.records import Change, Conversation, Snapshot, TenantSlots, Turn

T = TypeVar("T")

_MOST_CHANGES = 256


class Slot(NamedTuple):
    """A turn's permit to run under its tenant's cap. It is taken before the turn is claimed."""

    attempts: int
    """The turn's number of attempts before that claim."""
    claim_by: float
    """From then on the slot is overdue, unless one of its turns has a live lease."""
    runs_as: str
    """The ids of the turns that the claim may start. In a burst, that is the newest message, on
    which rival workers can differ."""

    def turns(self, turn_id: str, found: Mapping[str, Turn]) -> list[Turn]:
        """Those of the ``found`` turns that may use the slot."""
        return [found[id_] for id_ in {turn_id, *self.runs_as.split()} if id_ in found]

    def is_held(self, turn_id: str, found: Mapping[str, Turn]) -> bool:
        """Whether its turn is yet to be claimed, or is running."""
        turn = found.get(turn_id)
        if turn and turn.attempt == self.attempts and turn.position is not None:
            return True
        return any(each.status == "running" for each in self.turns(turn_id, found))


Holders = dict[str, Slot]


class _Slots:
    """A tenant's slots as they were read, and the changes made to them since."""

    def __init__(self, setup: Setup, tenant_ref: str, listed: Holders, now: float) -> None:
        self._setup, self._tenant_ref, self._now = setup, tenant_ref, now
        self._cap = setup.rules.max_running_per_tenant or 0
        # In this order, a burst that is claimed during the read is seen as waiting or as running.
        ids = [*listed, *(id_ for slot in listed.values() for id_ in slot.runs_as.split())]
        found = {turn.id: turn for turn in setup.turns.find([*dict.fromkeys(ids)])}
        self.holders = {id_: slot for id_, slot in listed.items() if slot.is_held(id_, found)}
        self._overdue = {
            id_: turns
            for id_, slot in self.holders.items()
            if slot.claim_by <= now and not _has_lease(turns := slot.turns(id_, found), now)
        }
        in_time = (found.get(id_) for id_ in self.holders if id_ not in self._overdue)
        self._still_parked = [turn for turn in in_time if turn and turn.wait_queue == tenant_ref]
        """The turns that have a slot, but are still in the wait queue."""
        self._room = self._cap - len(self.holders) + len(self._overdue) + len(self._still_parked)
        """How many turns at the front of the wait queue have a slot, or could get one."""

    def take(self, turn: Turn, runs_as: Turn) -> bool:
        holders = self.holders
        if rival := holders.get(turn.id):
            # Either worker may be the one whose claim commits.
            attempts = max(turn.attempt, rival.attempts)
            holders[turn.id] = self._slot(attempts, {runs_as.id, *rival.runs_as.split()})
            self._overdue.pop(turn.id, None)
        elif len(holders) + sum(each.arrival < turn.arrival for each in self._next()) < self._cap:
            holders[turn.id] = self._slot(turn.attempt, {runs_as.id})
        return turn.id in holders

    def hand_out(self) -> list[Turn]:
        while self._overdue:
            id_, turns = self._overdue.popitem()
            if _revoke(self._setup, turns[0].conversation, [turn.id for turn in turns]):
                del self.holders[id_]
        chosen = self._next()
        self.holders |= {turn.id: self._slot(turn.attempt, {turn.id}) for turn in chosen}
        to_wake, self._still_parked = self._still_parked + chosen, []
        return to_wake

    def _slot(self, attempts: int, runs_as: set[str]) -> Slot:
        claim_by = self._now + lease_length(self._setup)
        return Slot(attempts, claim_by, " ".join(sorted(runs_as)))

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


def _revoke(setup: Setup, conversation: Conversation, turn_ids: list[str]) -> bool:
    """Make every claim or renewal of these turns that is under way fail, unless one has a lease."""

    def decide(snapshot: Snapshot) -> tuple[bool, Change | None]:
        if _has_lease(turns := setup.turns.find(turn_ids), snapshot.clock):
            return False, None
        return True, transitions.give_up_workers(snapshot, turns)

    return setup.turns.transact(conversation, decide)


def _has_lease(turns: Sequence[Turn], now: float) -> bool:
    return any((turn.lease_until or 0) > now for turn in turns)


def _listed(stored: TenantSlots | None) -> Holders:
    """The slots that a stored record lists.

    A damaged record lists none, and is replaced. The cap holds again once its turns have ended.
    """
    with damage.passing_over("The record of a tenant's slots"):
        listed = decode(stored.holders) if stored else {}
        return {id_: Slot(int(n), float(at), str(ids)) for id_, (n, at, ids) in listed.items()}
    return {}

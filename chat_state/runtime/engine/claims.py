"""Takes a conversation's next turn, and first clears away those that are not to run."""

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import NamedTuple

from chat_state import signals
from chat_state.exceptions import LeaseLost
from chat_state.process.waiting import in_greenlet
from chat_state.runtime import events
from chat_state.runtime.effects.lease import Lease, lease_length
from chat_state.runtime.engine import ending, transitions, wait_queues
from chat_state.runtime.engine.dependents import payload_of
from chat_state.runtime.engine.renewal import Held, Renewals
from chat_state.runtime.engine.suspects import Admit, group_of, is_suspect
from chat_state.runtime.engine.transitions import FULL_BLAME, LeaseTerms
from chat_state.runtime.policy import bursts
from chat_state.runtime.setup import Setup
from chat_state.stores.chat.fences import lease_lost
from chat_state.stores.ids import new_owner
from chat_state.stores.records import (
    AWAITS_SUBSCRIPTION,
    Change,
    Conversation,
    Fence,
    Snapshot,
    Turn,
)


class Claim(NamedTuple):
    """A turn whose lease we hold, with the conversation as that commit left it."""

    turn: Turn
    snapshot: Snapshot
    payload: str | None
    """The stored payload, known only if the same commit added the turn."""
    has_message_entry: bool = False
    """Whether that commit also wrote its message into the transcript, and named its owner."""

    @classmethod
    def after(cls, before: Snapshot, writes: Change) -> "Claim":
        [turn] = (turn for turn in writes.saved if turn.status == "running")
        after = Snapshot(before.conversation, before.clock, before.read_at, writes.head, turn=turn)
        return cls(turn, after, writes.payloads.get(turn.id), bool(writes.other_writes))


class Blocked(Enum):
    TOO_EARLY = "it is not due yet"


class Parked(NamedTuple):
    """The result of a claim that has put the next turn into a wait queue instead."""

    turn: Turn


class _ClearedAway(NamedTuple):
    announce: Callable[[], None] = lambda: None


Ruling = tuple[Claim | Blocked | Parked | _ClearedAway | None, Change | None]


class ClaimRenewal:
    """Renews a lease from its claim's commit until an attempt takes that over.

    A greenlet hears of the commit only when its event loop is free, which a handler can prevent.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._held: Held | None = None

    def __enter__(self) -> "ClaimRenewal":
        return self

    def __exit__(self, *details: object) -> None:
        if self._held:
            Renewals.of(self._setup.store).remove(self._held)

    def cover(self, claim: Claim) -> None:
        """Start renewing the claim's lease. Call this before each try to commit the claim."""
        setup, turn = self._setup, claim.turn
        if in_greenlet() and setup.store.can_renew():
            self.__exit__()
            fence, length = Fence(turn.id, turn.owner), setup.rules.lock_ttl
            self._held = Renewals.of(setup.store).add_claim(fence, length)


def retake_if_late(setup: Setup, lease: Lease, claim: Claim) -> None:
    """Take the lease afresh if the claim's answer was so slow that half of it has passed."""

    def decide(snapshot: Snapshot) -> tuple[None, Change]:
        if not (turn := snapshot.turn) or turn.owner != lease.turn.owner:
            raise lease_lost(lease.fence)
        return None, transitions.take_lease(snapshot, turn, LeaseTerms(turn.owner, lease.length))

    if claim.snapshot.now() > (claim.turn.lease_until or 0) - lease.length / 2:
        lease.write(
            lambda fence: setup.turns.transact(claim.turn.conversation, decide, fence.turn_id)
        )


def lease_terms(setup: Setup) -> LeaseTerms:
    return LeaseTerms(new_owner(), lease_length(setup))


def starts_on_arrival(setup: Setup) -> bool:
    """Whether the commit that queues a turn may claim it.

    To take a slot under a tenant's cap, a turn must be stored first.
    """
    return not setup.rules.max_running_per_tenant


def claim_next(
    setup: Setup, conversation: Conversation, only: str, admit: Admit
) -> Claim | Blocked | Parked | None:
    """Claim the conversation's next turn, or say why not.

    If ``only`` names a turn, do nothing unless that turn is the next.
    """

    def decide(renewal: ClaimRenewal, snapshot: Snapshot) -> Ruling:
        found, writes = _decide(setup, only, admit, snapshot)
        if isinstance(found, Claim):
            renewal.cover(found)
        return found, writes

    while True:
        with ClaimRenewal(setup) as renewal:
            found = setup.turns.transact(conversation, partial(decide, renewal))
        if not isinstance(found, _ClearedAway):
            return found
        found.announce()
        only = ""


def _decide(setup: Setup, only: str, admit: Admit, snapshot: Snapshot) -> Ruling:
    rules = setup.rules
    if (turn := rules.mode.next_turn(snapshot)) is None:
        turn = rules.mode.upcoming(snapshot)
        is_early = turn and turn.status != "running"
        return Blocked.TOO_EARLY if is_early else None, rules.mode.corrected(snapshot)
    # A timer can fall due between a wake and its answer, and has then had no wake of its own.
    if turn.status == "pending":
        return _fire(setup, snapshot, turn)
    if only not in ("", turn.id):
        return None, None
    if turn.status == AWAITS_SUBSCRIPTION and not snapshot.subscribed:
        return _ignore(setup, snapshot, turn)
    if (counted := transitions.with_death_counted(turn)).blame >= FULL_BLAME:
        return _give_up(setup, snapshot, counted)
    if is_suspect(counted) and not admit(counted):
        wait_queue = setup.scope.suspects_queue(group_of(counted))
        return Parked(counted), transitions.park(snapshot, rules, turn, wait_queue)
    if rules.debounce and bursts.can_merge(turn):
        return _claim_burst(setup, snapshot, turn, rules.debounce)
    writes = transitions.claim(snapshot, rules, turn, lease_terms(setup))
    return _claim_or_park(setup, snapshot, turn, writes)


def _claim_or_park(setup: Setup, snapshot: Snapshot, turn: Turn, writes: Change) -> Ruling:
    claim = Claim.after(snapshot, writes)
    if not events.kind_of(turn).has_users_handler or wait_queues.take_slot(
        setup, snapshot, turn, claim.turn
    ):
        return claim, writes
    return Parked(turn), transitions.park(snapshot, setup.rules, turn, turn.tenant_ref)


def _claim_burst(setup: Setup, snapshot: Snapshot, front: Turn, debounce: float) -> Ruling:
    has_others = snapshot.head.waiting > 1
    queue = setup.turns.unfinished(front.conversation, bursts.MAX_BURST) if has_others else []
    burst = bursts.gather([front, *queue[1:]], debounce)
    if burst.ready_at > snapshot.clock:
        return Blocked.TOO_EARLY, transitions.await_burst(snapshot, setup.rules, burst)
    writes = transitions.claim_burst(snapshot, setup.rules, burst, lease_terms(setup))
    return _claim_or_park(setup, snapshot, front, writes)


def _fire(setup: Setup, snapshot: Snapshot, timer: Turn) -> Ruling:
    contents = setup.turns.contents(timer.id)
    stored = (contents and contents.payload) or "{}"
    payload = events.for_listing(stored)
    if (decision := payload.fire(setup.reception(snapshot))) is None:
        return _ClearedAway(), transitions.forget(snapshot, timer)
    lease = lease_terms(setup) if starts_on_arrival(setup) else None
    writes = transitions.fire(snapshot, setup.rules, timer, payload.kind, stored, decision, lease)
    return Claim.after(snapshot, writes) if lease else _ClearedAway(), writes


def _ignore(setup: Setup, snapshot: Snapshot, turn: Turn) -> Ruling:
    payload = payload_of(setup.turns, turn)
    about = {"conversation": turn.conversation.key, "turn_id": turn.public_id}
    announce = partial(
        setup.notify, signals.event_ignored, event=payload and payload.event, **about
    )
    return _ClearedAway(announce), transitions.forget(snapshot, turn)


def _give_up(setup: Setup, snapshot: Snapshot, turn: Turn) -> Ruling:
    error = LeaseLost(f"The turn's worker died {turn.deaths} times while running it.")
    payload = payload_of(setup.turns, turn)
    about = {"error": error, "event": payload and payload.event}
    announce = partial(setup.notify_turn, signals.turn_failed, turn, **about)
    return _ClearedAway(announce), ending.fail(setup, snapshot, turn, error, needs_operator=True)

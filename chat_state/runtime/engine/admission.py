"""Decides what becomes of an arriving event, and records it, in one atomic step."""

from enum import StrEnum
from functools import partial
from typing import NamedTuple

from chat_state import telemetry
from chat_state.exceptions import InvalidValue
from chat_state.process.transactions import open_transactions
from chat_state.runtime import events
from chat_state.runtime.effects.lease import tell_holder
from chat_state.runtime.effects.outbox import Item
from chat_state.runtime.engine import opening, transitions
from chat_state.runtime.engine.claims import Claim, ClaimRenewal
from chat_state.runtime.engine.dependents import dependents_of
from chat_state.runtime.engine.transitions import Arrival, LeaseTerms
from chat_state.runtime.events.fields import check_size
from chat_state.runtime.events.kinds import Event
from chat_state.runtime.events.message import MessagePayload
from chat_state.runtime.events.payload import Accepted, Outcome, Payload
from chat_state.runtime.policy import bursts
from chat_state.runtime.setup import Setup
from chat_state.stores.arguments import optional_seconds
from chat_state.stores.chat.swap import CompareAndSwap
from chat_state.stores.ids import digest
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Conversation, Snapshot, Turn

# The most wakes that arrivals send for one conversation's backlog. The second makes up for a first
# that was lost. More would only fill the broker in an outage.
_MOST_WAKES = 2
# A platform redelivers for as long as it gets errors, which from a broken handler is for ever.
_MAX_ATTEMPTS_BY_REDELIVERY = 5


def early_edit_key(turn_id: str) -> str:
    """The key of the stored value that keeps an edit until its message arrives."""
    return f"chat_state:edit:{turn_id}"


class UserCallable(StrEnum):
    """A question that one of the user's callables must answer before an event is admitted.

    The callable may be async, so it is not called here.
    """

    USER = "user"
    TENANT = "tenant"
    OVERLAP = "overlap"


class NeedsAnswer(NamedTuple):
    """A request to answer ``ask``, and then to try the admission again from this snapshot."""

    ask: UserCallable
    snapshot: Snapshot


class Verdict(NamedTuple):
    outcome: Outcome | None
    """None if the queue is full."""
    claim: Claim | None = None
    runnable: bool = False
    """Whether the conversation may now have a turn that anyone can claim."""
    needs_wake: bool = False
    """Whether no worker is likely to have been woken for its next turn."""
    next_turn: Turn | None = None
    """That turn, if it is known and due."""
    fenced_off: str = ""
    """The owner of the lease that this event has ended."""
    deferred: tuple[Item, Snapshot] | None = None
    """For an event that waits for the caller's transaction: its item, and what it was judged by."""


Ruling = tuple[Verdict | NeedsAnswer | None, Change | None]
"""With no verdict and no question, the event is to be judged again."""


class Admission:
    def __init__(self, setup: Setup, event: Event) -> None:
        self._kind = events.kind_for(event)
        check_size(event)
        self._setup, self.event = setup, event
        self._rules, self._mode = setup.rules, setup.rules.mode
        self.conversation = setup.scope.conversation(event.conversation)
        """The conversation of the event's turn. A click from elsewhere moves to its action's."""
        self.turn_id = self.conversation.turn_id(event.platform, event.id)
        self.answers: dict[UserCallable, str | None] = {}
        if setup.identify_user is None:
            self.answers[UserCallable.USER] = setup.user_of(event)
        if setup.identify_tenant is None:
            self.answers[UserCallable.TENANT] = None
        if self._kind.is_by_staff:
            self.answers = {
                UserCallable.USER: getattr(event, "user_id", None),
                UserCallable.TENANT: None,
            }
        self._lease: LeaseTerms | None = None
        self._trace = telemetry.current_trace()
        self._is_committed = self._waits_for_commit = False
        self._outbox_item: int | None = None

    @classmethod
    def of_committed(
        cls, setup: Setup, payload: Payload, tenant: str, outbox_item: int | None
    ) -> "Admission":
        """The admission of an event that waited for its caller's transaction to commit.

        The caller was told that it is queued, so ``max_pending`` does not refuse it.
        """
        admission = cls(setup, payload.event)
        admission.answers = {UserCallable.USER: payload.user_id, UserCallable.TENANT: tenant}
        admission._trace, admission._is_committed = payload.trace, True
        admission._outbox_item = outbox_item
        return admission

    def check_handler(self) -> None:
        """Raise if the site itself has sent the event, and the channel has no handler for it."""
        if self._kind.is_from_the_site:
            names = self._kind(event=self.event, user_id=None).handler_names
            if not self._setup.handlers.has(names):
                raise InvalidValue(f"Channel {self._setup.name!r} has no {names[-1]} handler.")

    def admit(
        self, terms: LeaseTerms | None = None, earlier: Snapshot | None = None
    ) -> Verdict | NeedsAnswer:
        """Decide what becomes of the event, and commit that.

        With the ``terms`` of a lease, a turn that may run at once is claimed as well.
        """
        self._lease = terms
        # Look for the caller's transaction before deciding: after a lost race, the decision runs
        # inside a transaction of the store's own.
        may_wait = self._kind.is_from_the_site and not self._is_committed
        self._waits_for_commit = may_wait and bool(open_transactions())
        ids = self.turn_id, self._kind.action_id(self.event, self._setup.store.key_prefix)
        with ClaimRenewal(self._setup) as renewal:
            decide = partial(self._decide_and_cover, renewal)
            swap = CompareAndSwap(self._setup.turns, self.conversation, decide, *ids, durable=True)
            decided = swap.run(earlier)
        if isinstance(decided, Verdict):
            tell_holder(decided.fenced_off)
        return decided or self.admit(terms)

    def _decide_and_cover(self, renewal: ClaimRenewal, snapshot: Snapshot) -> Ruling:
        decided, writes = self._decide(snapshot)
        if isinstance(decided, Verdict) and decided.claim:
            renewal.cover(decided.claim)
        return decided, writes

    def _decide(self, snapshot: Snapshot) -> Ruling:
        if known := snapshot.turn:
            return self._move_to(known.conversation) or self._decide_again(snapshot, known)
        if snapshot.event_finished:
            return self._refuse(snapshot, Outcome.DUPLICATE)
        reception = self._setup.reception(snapshot, self.answers.get(UserCallable.USER))
        if isinstance(accepted := self._kind.receive(self.event, reception), Outcome):
            return self._refuse(snapshot, accepted)
        if ruling := self._move_to(accepted.conversation) or self._drop_or_ask(snapshot):
            return ruling
        for ask in (UserCallable.USER, UserCallable.TENANT):
            if ask not in self.answers:
                return NeedsAnswer(ask, snapshot), None
        if deferral := self._defer(snapshot, self.answers[UserCallable.TENANT] or ""):
            return deferral
        accepted = self._with_early_edit(snapshot, accepted)
        return self._enqueue(snapshot, self._arrival(accepted), accepted.payload)

    def _defer(self, snapshot: Snapshot, tenant: str) -> Ruling | None:
        if self._waits_for_commit:
            user_id = self.answers.get(UserCallable.USER)
            payload = self._kind(event=self.event, user_id=user_id, trace=self._trace)
            item = {"payload": payload.pack(), "tenant": tenant}
            return Verdict(Outcome.QUEUED, deferred=(item, snapshot)), None
        return None

    def _with_early_edit(self, snapshot: Snapshot, accepted: Accepted) -> Accepted:
        payload = accepted.payload
        if self.turn_id in snapshot.head.early_edits and isinstance(payload, MessagePayload):
            changes = self._setup.store.get(early_edit_key(self.turn_id), {})
            return accepted._replace(payload=payload.with_edit(changes))
        return accepted

    def _decide_again(self, snapshot: Snapshot, known: Turn) -> Ruling:
        """Decide on an event that has a turn already. A redelivery reruns a failed turn."""
        is_open = not known.needs_operator and known.attempt < _MAX_ATTEMPTS_BY_REDELIVERY
        is_expired = known.is_expired(snapshot.clock)
        if not (is_expired or (known.status == "failed" and is_open)):
            return self._refuse(snapshot, Outcome.DUPLICATE)
        dependents = dependents_of(self._setup.turns, [known])
        if is_expired:
            return None, transitions.forget(snapshot, known, dependents)
        arrival = Arrival(known, None, dependents)
        return (
            self._drop_or_ask(snapshot)
            or self._defer(snapshot, known.tenant)
            or self._enqueue(snapshot, arrival)
        )

    def _move_to(self, conversation: Conversation | None) -> Ruling | None:
        """Switch to ``conversation`` if it is another one, and have the event judged again.

        A turn is changed only through the head of its own conversation.
        """
        if conversation is None or conversation.id == self.conversation.id:
            return None
        self.conversation = conversation
        return None, None

    def _is_for_a_handler(self, snapshot: Snapshot) -> bool:
        """Whether the event is a message, and no person has taken its conversation over."""
        return self._kind.is_message and not snapshot.head.staff_ref

    def _drop_or_ask(self, snapshot: Snapshot) -> Ruling | None:
        if not (self._is_for_a_handler(snapshot) and self._mode.blocking_turn(snapshot)):
            return None
        if self._rules.on_overlap and UserCallable.OVERLAP not in self.answers:
            return NeedsAnswer(UserCallable.OVERLAP, snapshot), None
        is_dropped = self.answers.get(UserCallable.OVERLAP, "drop") == "drop"
        return self._refuse(snapshot, Outcome.DROPPED) if is_dropped else None

    def _arrival(self, accepted: Accepted) -> Arrival:
        event, scope = self.event, self.conversation.in_scope
        turn = Turn(
            self.conversation,
            self.turn_id,
            AWAITS_SUBSCRIPTION if accepted.awaits_subscription else "waiting",
            kind=self._kind.kind,
            dedup_ttl=max(self._rules.dedup_ttl, optional_seconds(event.dedup_ttl) or 0),
            user_ref=scope.user_ref(self.answers[UserCallable.USER]),
            actor_ref=digest(scope.id, event.platform, event.actor or ""),
            subject_ref=accepted.subject_ref,
            tenant=accepted.tenant or self.answers[UserCallable.TENANT] or "",
        )
        accepted.payload.trace = self._trace
        return Arrival(turn, accepted.payload.pack(), decision=accepted.decision)

    def _among_others(self, snapshot: Snapshot, arrival: Arrival) -> Arrival:
        """A message's arrival, with what it does to the turn at the front."""
        turns, turn, is_new = self._setup.turns, arrival.turn, arrival.payload is not None
        if debounce := self._rules.debounce:
            full_burst = bursts.first_of_full_burst(snapshot)
            arrival = arrival._replace(debounce=debounce if is_new else None, full_burst=full_burst)
        is_forced = self.answers.get(UserCallable.OVERLAP) == "force"
        if is_forced and (rival := self._mode.forced_out(snapshot, turn)):
            return arrival._replace(
                forced_out=rival, their_dependents=dependents_of(turns, [rival])
            )
        if is_new and (running := self._mode.interrupted(snapshot, turn)):
            queue = turns.unfinished(self.conversation) if snapshot.head.waiting else []
            return arrival._replace(
                interrupted=running,
                their_dependents=dependents_of(turns, [running]),
                next_message=bursts.next_message(queue, running),
            )
        return arrival

    def _enqueue(self, snapshot: Snapshot, arrival: Arrival, new: Payload | None = None) -> Ruling:
        """Build the change that queues the turn, or refuse the turn if the queue is full.

        ``new`` is the payload, unless the turn is a failed one whose event came again.
        """
        arrival = (
            self._among_others(snapshot, arrival) if self._is_for_a_handler(snapshot) else arrival
        )
        ended = arrival.interrupted or arrival.forced_out
        if self._lease and _is_alone(snapshot, arrival):
            # The usual case, which needs no look at the queue as it would be.
            writes = transitions.enqueue(snapshot, self._rules, arrival, self._lease)
            if new and (first := opening.writes_for_claim(self._setup, writes.added[0], new)):
                writes = writes._replace(other_writes=first)
            return Verdict(Outcome.QUEUED, Claim.after(snapshot, writes), runnable=True), writes
        writes = transitions.enqueue(snapshot, self._rules, arrival, None)
        after, queued = snapshot.after(writes), writes.saved[0]
        may_start = self._mode.may_start(after, queued)
        if may_start and self._lease:
            writes = transitions.enqueue(snapshot, self._rules, arrival, self._lease)
        elif not (ended or self._is_committed) and snapshot.head.waiting >= self._rules.max_pending:
            return self._refuse(snapshot, None)
        # A turn of staff's passes one that was due, whose wake will then find that it is not next.
        is_first = may_start and not self._mode.overlaps
        due = None if ended or is_first else self._mode.next_turn(snapshot)
        is_news = may_start or after.front != snapshot.front
        verdict = Verdict(
            Outcome.QUEUED,
            Claim.after(snapshot, writes) if may_start and self._lease else None,
            runnable=bool(due) or is_news,
            needs_wake=writes.head.waiting <= _MOST_WAKES if due else is_news,
            next_turn=due or (queued if may_start else None),
            fenced_off=ended.owner if ended else "",
        )
        return verdict, writes._replace(outbox_item=self._outbox_item)

    def _refuse(self, snapshot: Snapshot, outcome: Outcome | None) -> Ruling:
        due = self._mode.next_turn(snapshot)
        is_stranded = bool(due and due.status == "running" and snapshot.head.waiting < _MOST_WAKES)
        return Verdict(outcome, None, bool(due), is_stranded, due), None


def _is_alone(snapshot: Snapshot, arrival: Arrival) -> bool:
    """Whether the conversation has no other turn, and nothing puts this one off."""
    is_plain = arrival.turn.status == "waiting" and not (arrival.debounce or arrival.dependents)
    return is_plain and not (snapshot.head.unfinished or snapshot.soonest)

"""Decides what becomes of an arriving event, and records it, in one atomic step."""

from enum import Enum
from typing import NamedTuple

from chat_state.exceptions import InvalidValue
from chat_state.runtime import actions, lease, telemetry, tokens
from chat_state.runtime.events import Action, Click, Event, Message, Outcome
from chat_state.runtime.payloads import Payload, check_size
from chat_state.runtime.setup import Setup
from chat_state.runtime.thread_transcript import with_the_claim
from chat_state.runtime.turns import order, overlap, transitions
from chat_state.runtime.turns.dependents import dependents_of
from chat_state.runtime.turns.execution import Claim
from chat_state.runtime.turns.transitions import Arrival, LeaseTerms
from chat_state.stores.arguments import optional_seconds
from chat_state.stores.ids import digest
from chat_state.stores.opening import Opening, assume_idle
from chat_state.stores.records import (
    AWAITS_SUBSCRIPTION,
    Change,
    Opened,
    Snapshot,
    StoredAction,
    Turn,
)
from chat_state.stores.transaction import Transaction

# The second makes up for a first that was lost. More would only fill the broker in an outage.
_MOST_WAKES = 2
# A platform redelivers for as long as it gets errors, which from a broken handler is for ever.
_MAX_ATTEMPTS_BY_REDELIVERY = 5


class Ask(Enum):
    """A callable of the user's must answer first. It may be async, so it is not called here."""

    USER = "user"
    OVERLAP = "overlap"


class Question(NamedTuple):
    """Nothing is decided yet. Answer, and try again from this snapshot."""

    ask: Ask
    snapshot: Snapshot


class Verdict(NamedTuple):
    """What became of the event."""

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


Decided = Verdict | Question | None
"""With None, the event is to be judged afresh."""
Ruling = tuple[Decided, Change | None]


class Admission:
    """One event on its way in."""

    def __init__(self, setup: Setup, event: Event) -> None:
        if not isinstance(event, Message | Click):
            raise InvalidValue(f"dispatch takes a Message or a Click, not {type(event).__name__}.")
        check_size(event)
        self._setup, self._rules, self._scope = setup, setup.rules, setup.scope
        self.event = event
        self.conversation = self._scope.conversation(event.conversation)
        """Where its turn is. For a click from elsewhere, that changes to its action's."""
        self.turn_id = digest(self.conversation.id, event.platform, event.id)
        self.answers: dict[Ask, str | None] = {}
        if setup.identify_user is None:
            self.answers[Ask.USER] = event.actor and f"{event.platform}:{event.actor}"
        self._lease: LeaseTerms | None = None
        self._trace = telemetry.current_trace()

    def admit(
        self, terms: LeaseTerms | None = None, earlier: Snapshot | None = None
    ) -> Verdict | Question:
        """With the ``terms`` of a lease, a turn that may run at once is claimed as well."""
        self._lease, action_id = terms, ""
        if isinstance(self.event, Click):
            action_id = tokens.action_id(self._setup.store.key_prefix, self.event.token)
        turns = self._setup.turns
        transaction = Transaction(turns, self.conversation, self._decide, self.turn_id, action_id)
        if isinstance(self.event, Message) and isinstance(turns, Opening) and earlier is None:
            decided = self._admit_assuming(transaction, turns, self.event)
        else:
            decided = transaction.run(earlier)
        if isinstance(decided, Verdict):
            lease.tell_holder(decided.fenced_off)
        return decided or self.admit(terms)

    def _admit_assuming(
        self, transaction: Transaction[Decided], turns: Opening, message: Message
    ) -> Decided:
        """Most messages come to an idle conversation, and then need only one round trip."""
        opened: list[Opened] = []

        def commit(assumed: Snapshot, writes: Change) -> Snapshot | None:
            [turn], user_id = writes.added, self.answers[Ask.USER]
            is_claim = turn.status == "running"
            entry = with_the_claim(self._setup, turn, user_id, message) if is_claim else None
            found = turns.open(assumed, writes, entry, needs_subscription=not message.is_mention)
            if isinstance(found, Snapshot):
                return found
            opened.append(found)
            return None

        decided = transaction.run_assuming(assume_idle(self.conversation), commit)
        if opened and isinstance(decided, Verdict) and (claim := decided.claim):
            is_alone = self._rules.mode != "parallel"
            return decided._replace(claim=claim.opened(opened[0], is_alone=is_alone))
        return decided

    def _decide(self, snapshot: Snapshot) -> Ruling:
        known = snapshot.turn
        if known and known.is_expired(snapshot.clock):
            return None, transitions.forget(snapshot, known)
        if known and _is_rerun_by_redelivery(known):
            arrival = Arrival(known, None, dependents_of(self._setup.turns, [known]))
            return self._overlap_verdict(snapshot) or self._enqueue(snapshot, arrival)
        if known or snapshot.event_finished:
            return self._refuse(snapshot, Outcome.DUPLICATE)
        if isinstance(self.event, Click):
            return self._decide_click(snapshot, self.event)
        return self._decide_message(snapshot, self.event)

    def _decide_message(self, snapshot: Snapshot, message: Message) -> Ruling:
        routed = message.is_mention or snapshot.subscribed
        if not self._setup.handlers.takes(message) or not (routed or snapshot.head.unfinished):
            return self._refuse(snapshot, Outcome.IGNORED)
        if ruling := self._overlap_verdict(snapshot) or self._ask_for_user(snapshot):
            return ruling
        turn, payload = self._new_turn(message)
        turn = turn if routed else turn._replace(status=AWAITS_SUBSCRIPTION)
        return self._enqueue(snapshot, Arrival(turn, payload))

    def _decide_click(self, snapshot: Snapshot, click: Click) -> Ruling:
        found = actions.judge(snapshot, click)
        if isinstance(found, Outcome):
            return self._refuse(snapshot, found)
        stored, terms, choice = found
        if stored.conversation.id != self.conversation.id:
            self.conversation = stored.conversation
            return None, None
        if terms.times_out and self._has_timed_out(snapshot, stored):
            return self._refuse(snapshot, Outcome.ALREADY_DECIDED)
        if ruling := self._ask_for_user(snapshot):
            return ruling
        turn, payload = self._new_turn(
            Action(name=stored.name, data=terms.data, choice=choice, actor=click.actor, click=click)
        )
        turn = turn._replace(kind="click", subject_ref=stored.user_ref)
        decided = None
        if choice is not None:
            decided = actions.decided(stored, snapshot.now(), self._rules.action_retention)
            decided = decided._replace(
                choice=choice, decided_by=click.actor or "", decider_ref=turn.user_ref
            )
        return self._enqueue(snapshot, Arrival(turn, payload, decided=decided))

    def _has_timed_out(self, snapshot: Snapshot, action: StoredAction) -> bool:
        """So that a click cannot approve after the limit, only because no worker was free."""
        timers = self._setup.turns.find([actions.timeout_id(action.id)])
        return any((timer.ready_at or 0) <= snapshot.clock for timer in timers)

    def _overlap_verdict(self, snapshot: Snapshot) -> Ruling | None:
        if isinstance(self.event, Click) or not overlap.rival(snapshot, self._rules):
            return None
        if self._rules.on_overlap and Ask.OVERLAP not in self.answers:
            return Question(Ask.OVERLAP, snapshot), None
        is_dropped = self.answers.get(Ask.OVERLAP, "drop") == "drop"
        return self._refuse(snapshot, Outcome.DROPPED) if is_dropped else None

    def _ask_for_user(self, snapshot: Snapshot) -> Ruling | None:
        return None if Ask.USER in self.answers else (Question(Ask.USER, snapshot), None)

    def _new_turn(self, cause: Message | Action) -> tuple[Turn, str]:
        event, user_id = self.event, self.answers[Ask.USER]
        turn = Turn(
            self.conversation,
            self.turn_id,
            "waiting",
            dedup_ttl=max(self._rules.dedup_ttl, optional_seconds(event.dedup_ttl) or 0),
            user_ref=self._scope.user_ref(user_id),
            actor_ref=digest(self._scope.id, event.platform, event.actor or ""),
        )
        return turn, Payload(cause, user_id, trace=self._trace).pack()

    def _enqueue(self, snapshot: Snapshot, arrival: Arrival) -> Ruling:
        rules, head, forced = self._rules, snapshot.head, self.answers.get(Ask.OVERLAP) == "force"
        arrival = overlap.with_effects(self._setup.turns, snapshot, rules, arrival, forced=forced)
        ended = arrival.interrupted or next(iter(arrival.superseded), None)
        due = None if ended else order.next_turn(snapshot, rules)
        is_first = (head.unfinished == bool(ended) and not due) or rules.mode == "parallel"
        may_run = is_first and arrival.turn.status != AWAITS_SUBSCRIPTION
        terms = self._lease if may_run else None
        if not terms and not ended and head.waiting >= rules.max_pending:
            return self._refuse(snapshot, None)

        writes = transitions.enqueue(snapshot, rules, arrival, terms)
        changes_front = may_run or bool(ended or arrival.hurried)
        is_next = may_run and not (rules.debounce and arrival.turn.kind == "message")
        verdict = Verdict(
            Outcome.QUEUED,
            Claim.after(snapshot, writes) if terms else None,
            runnable=bool(due) or changes_front,
            needs_wake=writes.head.waiting <= _MOST_WAKES if due else changes_front,
            next_turn=due or (writes.saved[0] if is_next else None),
            fenced_off=ended.owner if ended else "",
        )
        return verdict, writes

    def _refuse(self, snapshot: Snapshot, outcome: Outcome | None) -> Ruling:
        due = order.next_turn(snapshot, self._rules)
        is_stranded = bool(due and due.status == "running" and snapshot.head.waiting < _MOST_WAKES)
        return Verdict(outcome, None, bool(due), is_stranded, due), None


def _is_rerun_by_redelivery(turn: Turn) -> bool:
    is_open = not turn.needs_operator and turn.attempt < _MAX_ATTEMPTS_BY_REDELIVERY
    return turn.status == "failed" and is_open

"""Decides what becomes of an arriving event, and records it, in one atomic step."""

from enum import Enum
from typing import NamedTuple

from chat_state.exceptions import InvalidValue
from chat_state.runtime import actions, tokens
from chat_state.runtime.events import Action, Click, Event, Message, Outcome
from chat_state.runtime.payloads import Payload, check_size
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import failures, transitions
from chat_state.runtime.turns.execution import Claim
from chat_state.runtime.turns.transitions import LeaseTerms
from chat_state.stores.arguments import optional_seconds
from chat_state.stores.ids import digest
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Snapshot, StoredAction, Turn

# The second makes up for a first that was lost. More would only fill the broker in an outage.
_MOST_WAKES = 2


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
    """Whether the conversation now has a turn that anyone may claim."""
    to_wake: Turn | None = None
    """That turn, unless a worker has most likely been woken for it already."""


Ruling = tuple[Verdict | Question, Change | None]


class Admission:
    """One event on its way in."""

    def __init__(self, setup: Setup, event: Event) -> None:
        if not isinstance(event, Message | Click):
            raise InvalidValue(f"dispatch takes a Message or a Click, not {type(event).__name__}.")
        check_size(event)
        self._setup, self._rules, self._scope = setup, setup.rules, setup.scope
        self.event = event
        self.conversation = self._scope.conversation(event.conversation)
        self.turn_id = digest(self.conversation.id, event.platform, event.id)
        self.answers: dict[Ask, str | None] = {}
        if setup.identify_user is None:
            self.answers[Ask.USER] = event.actor and f"{event.platform}:{event.actor}"
        self._lease: LeaseTerms | None = None

    def admit(
        self, lease: LeaseTerms | None = None, earlier: Snapshot | None = None
    ) -> Verdict | Question:
        """With a ``lease``, a turn that may run at once is claimed in the same step."""
        self._lease, action_id = lease, ""
        if isinstance(self.event, Click):
            action_id = tokens.action_id(self._setup.store.key_prefix, self.event.token)
        transact = self._setup.turns.transact
        decided = transact(self.conversation, self._decide, self.turn_id, action_id, earlier)
        return decided or self.admit(lease)

    def _decide(self, snapshot: Snapshot) -> tuple[Verdict | Question | None, Change | None]:
        known = snapshot.turn
        if known and known.is_expired(snapshot.clock):
            return None, transitions.forget(snapshot, known)
        if known and transitions.is_rerun_by_redelivery(known):
            return self._enqueue(snapshot, known)
        if known or snapshot.event_finished:
            return self._refuse(snapshot, Outcome.DUPLICATE)
        if isinstance(self.event, Click):
            return self._decide_click(snapshot, self.event)
        routed = self.event.is_mention or snapshot.subscribed
        if not self._setup.handlers.takes(self.event) or not (routed or snapshot.head.unfinished):
            return self._refuse(snapshot, Outcome.IGNORED)
        return self._enqueue(snapshot, self.event, awaits_subscription=not routed)

    def _decide_click(self, snapshot: Snapshot, click: Click) -> Ruling:
        found = actions.judge(snapshot, click)
        if isinstance(found, Outcome):
            return self._refuse(snapshot, found)
        stored, terms, choice = found
        action = Action(
            name=stored.name, data=terms.data, choice=choice, actor=click.actor, click=click
        )
        return self._enqueue(snapshot, action, stored=stored)

    def _enqueue(
        self,
        snapshot: Snapshot,
        what: Turn | Message | Action,
        *,
        awaits_subscription: bool = False,
        stored: StoredAction | None = None,
    ) -> Ruling:
        """Apply the concurrency mode to a new event, or to a failed turn that came again."""
        rival = self._rival(snapshot)
        if rival and self._rules.on_overlap and Ask.OVERLAP not in self.answers:
            return Question(Ask.OVERLAP, snapshot), None
        if rival and self.answers.get(Ask.OVERLAP) != "force":
            return self._refuse(snapshot, Outcome.DROPPED)
        # A decided click must run, and a follow-up that may yet be ignored must not end a turn.
        superseded = (
            rival if rival and rival.kind == "message" and not awaits_subscription else None
        )
        alone = snapshot.head.unfinished == bool(superseded)
        may_run = not awaits_subscription and (alone or self._rules.mode == "parallel")
        lease = self._lease if may_run else None
        if not lease and snapshot.head.waiting >= self._rules.max_pending and not superseded:
            return self._refuse(snapshot, None)
        if not isinstance(what, Turn) and Ask.USER not in self.answers:
            return Question(Ask.USER, snapshot), None

        turn = what if isinstance(what, Turn) else self._new_turn(stored, awaits_subscription)
        payload = None if isinstance(what, Turn) else Payload(what, self.answers[Ask.USER]).pack()
        writes = transitions.enqueue(
            snapshot,
            self._rules,
            turn,
            payload=payload,
            follow_ups=failures.follow_ups_of(self._setup.turns, [turn]),
            lease=lease,
            superseded=superseded,
            decided=stored and self._decided(snapshot, stored, what, turn),
        )
        claim = Claim.after(snapshot, writes) if lease else None
        earlier = None if superseded else transitions.next_turn(snapshot, self._rules)
        if earlier:
            to_wake = earlier if writes.head.waiting <= _MOST_WAKES else None
        elif superseded and not alone:
            [to_wake] = self._setup.turns.unfinished(self.conversation)[1:2] or [superseded]
        else:
            to_wake = writes.saved[0] if may_run else None
        return Verdict(Outcome.QUEUED, claim, bool(earlier or to_wake), to_wake), writes

    def _rival(self, snapshot: Snapshot) -> Turn | None:
        """The turn for whose sake drop mode would drop this event."""
        front = snapshot.front
        if self._rules.mode != "drop" or isinstance(self.event, Click) or front is None:
            return None
        return None if transitions.is_dead(front, snapshot.clock) else front

    def _new_turn(self, stored: StoredAction | None, awaits_subscription: bool) -> Turn:
        return Turn(
            self.conversation,
            self.turn_id,
            AWAITS_SUBSCRIPTION if awaits_subscription else "waiting",
            kind="click" if stored else "message",
            dedup_ttl=max(self._rules.dedup_ttl, optional_seconds(self.event.dedup_ttl) or 0),
            user_ref=self._scope.user_ref(self.answers[Ask.USER]),
            subject_ref=stored.user_ref if stored else "",
        )

    def _decided(
        self, snapshot: Snapshot, stored: StoredAction, action: object, turn: Turn
    ) -> StoredAction | None:
        if not isinstance(action, Action) or action.choice is None:
            return None
        now = snapshot.now()
        return stored._replace(
            choice=action.choice,
            decided_by=action.actor or "",
            decider_ref=turn.user_ref,
            decided_at=now,
            expires_at=now + self._rules.action_retention,
        )

    def _refuse(self, snapshot: Snapshot, outcome: Outcome | None) -> Ruling:
        turn = transitions.next_turn(snapshot, self._rules)
        is_stranded = turn and turn.status == "running" and snapshot.head.waiting < _MOST_WAKES
        return Verdict(outcome, None, bool(turn), turn if is_stranded else None), None

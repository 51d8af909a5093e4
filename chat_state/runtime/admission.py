"""Decides what becomes of an arriving event, and records it, in one atomic step."""

from enum import Enum
from typing import TYPE_CHECKING, Literal, NamedTuple

from chat_state.exceptions import InvalidValue
from chat_state.runtime import actions, schedule, tokens
from chat_state.runtime.events import Action, Click, Event, Message, Outcome
from chat_state.runtime.payloads import Payload
from chat_state.runtime.schedule import Claim
from chat_state.stores.arguments import optional_seconds
from chat_state.stores.changes import change
from chat_state.stores.codec import encode
from chat_state.stores.ids import digest
from chat_state.stores.records import Change, Scope, Status, StoredAction, Turn, View

if TYPE_CHECKING:
    from chat_state.runtime.channel import Channel


class Ask(Enum):
    """A callable of the user's must answer first. It may be async, so it is not called here."""

    USER = "user"
    OVERLAP = "overlap"


class Verdict(NamedTuple):
    result: Outcome | Ask | Literal["full", "again"]
    view: View
    claim: Claim | None = None
    runnable: bool = False
    """Whether the conversation now has a turn that nobody holds."""
    payload: str | None = None


Ruling = tuple[Verdict, Change | None]


class Admission:
    def __init__(self, channel: "Channel", event: Event) -> None:
        if not isinstance(event, Message | Click):
            raise InvalidValue(f"dispatch takes a Message or a Click, not {type(event).__name__}.")
        encode(event.data)
        self.channel, self.event, self.store = channel, event, channel.store
        self._rules = channel.config.rules
        self._scope = Scope.of(self.store.key_prefix, channel.name)
        self.conversation = self._scope.conversation(event.conversation)
        self.turn_id = digest(self.conversation.id, event.platform, event.id)
        self.answers: dict[Ask, str | None] = {}
        if channel.identify_user == "platform":
            self.answers[Ask.USER] = event.actor and f"{event.platform}:{event.actor}"
        self._lease: float | None = None

    def admit(self, lease: float | None, view: View | None = None) -> Verdict:
        """With a ``lease``, a turn that may run at once is claimed in the same step."""
        self._lease = lease
        action_id = ""
        if isinstance(self.event, Click):
            action_id = tokens.action_id(self.store.key_prefix, self.event.token)
        turns = self.store.storage.turns
        verdict = turns.transact(self.conversation, self._decide, self.turn_id, action_id, view)
        return self.admit(lease) if verdict.result == "again" else verdict

    def _decide(self, view: View) -> Ruling:
        known = view.turn
        if known and known.is_expired(view.clock):
            return Verdict("again", view), change(view, remove=known)
        if view.finished or (known and (known.status != "failed" or known.needs_operator)):
            return self._refuse(Outcome.DUPLICATE, view)
        if known:
            return self._place(view, known)
        if isinstance(self.event, Click):
            return self._decide_click(view, self.event)
        routed = self.event.is_mention or view.subscribed
        if not self.channel.handlers.takes(self.event) or not (routed or view.head.unfinished):
            return self._refuse(Outcome.IGNORED, view)
        return self._place(view, self.event, "waiting" if routed else "held")

    def _decide_click(self, view: View, click: Click) -> Ruling:
        found = actions.judge(view, click)
        if isinstance(found, Outcome):
            return self._refuse(found, view)
        stored, terms, choice = found
        action = Action(
            name=stored.name, data=terms.data, choice=choice, actor=click.actor, click=click
        )
        return self._place(view, action, stored=stored)

    def _place(
        self,
        view: View,
        what: Turn | Message | Action,
        status: Status = "waiting",
        stored: StoredAction | None = None,
    ) -> Ruling:
        """Apply the concurrency mode to a new event, or to a failed turn that came again."""
        rival = self._rival(view)
        if rival and self._rules.on_overlap and Ask.OVERLAP not in self.answers:
            return Verdict(Ask.OVERLAP, view), None
        if rival and self.answers.get(Ask.OVERLAP) != "force":
            return self._refuse(Outcome.DROPPED, view)
        # A decided click must run, and a follow-up that may yet be ignored must not end a turn.
        ousted = rival if rival and not rival.is_click and status != "held" else None
        alone = view.head.unfinished == bool(ousted)
        may_run = status != "held" and (alone or self._rules.mode == "parallel")
        lease = self._lease if may_run else None
        if not lease and view.head.waiting >= self._rules.max_pending and not ousted:
            return self._refuse("full", view)
        if not isinstance(what, Turn) and Ask.USER not in self.answers:
            return Verdict(Ask.USER, view), None

        turn = what if isinstance(what, Turn) else self._new_turn(stored)
        turn = schedule.queued(turn, view, status)
        turn = schedule.started(turn, view, lease) if lease else turn
        payload = None if isinstance(what, Turn) else Payload(what, self.answers[Ask.USER]).pack()
        writes = change(
            view,
            add=(turn, payload) if payload else None,
            update=(what, turn) if isinstance(what, Turn) else None,
            remove=ousted,
            remember=True,
            action=self._decided(stored, what, turn) if stored else None,
        )
        claim = Claim.after(view, writes, turn) if lease else None
        runnable = may_run or bool(ousted or schedule.next_turn(view, self._rules))
        return Verdict(Outcome.QUEUED, view, claim, runnable, payload), writes

    def _rival(self, view: View) -> Turn | None:
        """The turn for whose sake drop mode would drop this event."""
        if self._rules.mode != "drop" or isinstance(self.event, Click) or view.front is None:
            return None
        return None if schedule.is_dead(view.front, view.clock) else view.front

    def _new_turn(self, stored: StoredAction | None) -> Turn:
        return Turn(
            self.conversation,
            self.turn_id,
            "waiting",
            is_click=stored is not None,
            dedup_ttl=max(self._rules.dedup_ttl, optional_seconds(self.event.dedup_ttl) or 0),
            user_ref=self._scope.user_ref(self.answers[Ask.USER]),
            subject_ref=stored.user_ref if stored else "",
        )

    def _decided(self, stored: StoredAction, action: object, turn: Turn) -> StoredAction | None:
        if not isinstance(action, Action) or action.choice is None:
            return None
        return stored._replace(
            choice=action.choice,
            decided_by=action.actor or "",
            decider_ref=turn.user_ref,
            decided_at=turn.queued_at,
            expires_at=turn.queued_at + self._rules.action_retention,
        )

    def _refuse(self, result: Outcome | Literal["full"], view: View) -> Ruling:
        return Verdict(result, view, runnable=bool(schedule.next_turn(view, self._rules))), None

"""Clicks on callbacks and approvals. An approval's timeout is a click by nobody."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from django.utils.translation import gettext

from chat_state.runtime.events import decisions
from chat_state.runtime.events.decisions import Decision
from chat_state.runtime.events.fields import clean
from chat_state.runtime.events.handlers import named
from chat_state.runtime.events.payload import Accepted, Outcome, Payload, Reception, Speaker, build
from chat_state.runtime.events.terms import Terms, with_terms
from chat_state.stores import tokens
from chat_state.stores.arguments import Duration, check_key
from chat_state.stores.ids import digest
from chat_state.stores.records import StoredAction


@dataclass(frozen=True, kw_only=True)
class Click:
    """A press of a button that carries one of our tokens."""

    id: str
    conversation: str
    token: str = field(repr=False)
    actor: str | None
    platform: str = "web"
    data: Any = None
    dedup_ttl: Duration | None = None
    is_partial: bool = False
    """Whether the platform told only the start of the conversation's key, up to a colon."""

    def __post_init__(self) -> None:
        clean(self)
        check_key(self.token, "Click.token")

    def may_be_in(self, conversation: str) -> bool:
        """Whether the click may be from this conversation, given the key that the platform sent."""
        is_start = self.is_partial and conversation.startswith(f"{self.conversation}:")
        return is_start or conversation == self.conversation


@dataclass(frozen=True, kw_only=True)
class PartialApproval(Click):
    """A page's click that approves some of an agent's calls, and denies the others."""

    denied_calls: list[str]


def decision_id(action_id: str) -> str:
    """Return the id of the click that decides an approval.

    By this id a page knows that the click's turn continues from the approval's question.
    """
    return f"decision {action_id}"


@dataclass(frozen=True, kw_only=True)
class Action:
    """A click on a callback or an approval, with what was stored behind the token."""

    name: str
    data: Any
    choice: str | None
    """None for a callback, and after a timeout."""
    actor: str | None
    click: Click
    """After a timeout or ``decide``, a stand-in with the conversation and platform, and no data."""
    timed_out: bool = False


@dataclass(kw_only=True)
class ClickPayload(Payload):
    """A click as its turn keeps it.

    The turn is never dropped or stopped, since that would lose a decision.

    A callback's turn belongs to whoever clicked, and an approval's to the user who was asking.
    """

    kind, marker, event_class = "click", "action", Click

    name: str
    data: Any
    choice: str | None = None
    timed_out: bool = False
    asked_by: str | None = None
    """If another user has decided: the asker's actor, or the empty string if they had none."""

    @classmethod
    def action_id(cls, event: Click, key_prefix: str) -> str:
        return tokens.action_id(key_prefix, event.token)

    def id_of_action(self, key_prefix: str) -> str:
        return str(self.event.id) if self.timed_out else self.action_id(self.event, key_prefix)

    @classmethod
    def receive(cls, event: Click, at: Reception) -> Accepted | Outcome:
        action = at.snapshot.action
        terms = action and action.expires_at > at.snapshot.clock and Terms.unpack(action.terms)
        if not (action and terms):
            return Outcome.EXPIRED
        if isinstance(payload := cls.from_choice(event, at, action, terms), Outcome):
            return payload
        accepted = Accepted(payload, action.conversation, subject_ref=action.user_ref)
        if payload.choice is None:
            return accepted
        if isinstance(event, PartialApproval):
            action = with_terms(action, denied_calls=event.denied_calls)
        decided = action._replace(
            choice=payload.choice,
            decided_by=event.actor or "",
            decider_ref=action.conversation.in_scope.user_ref(at.user_id),
        )
        decision = decisions.decide(at.turns, at.snapshot, decided, at.action_retention)
        # A timeout that is due wins, so that a late click cannot approve just because no worker was
        # free to fire it.
        if not decision or any((t.ready_at or 0) <= at.snapshot.clock for t in decision.timeouts):
            return Outcome.ALREADY_DECIDED
        return accepted._replace(decision=decision, tenant=terms.tenant)

    @classmethod
    def from_choice(
        cls, event: Click, at: Reception, action: StoredAction, terms: Terms
    ) -> Self | Outcome:
        """The payload with the event's choice, or the refusal of a click that may not choose."""
        if digest(event.token) not in terms.choices:
            return Outcome.EXPIRED
        if not _is_allowed(event, at, action, terms):
            return Outcome.FORBIDDEN
        choice = terms.choices[digest(event.token)]
        payload = cls(
            event=event, user_id=at.user_id, name=action.name, data=terms.data, choice=choice
        )
        is_by_maker = terms.user_id == at.user_id if terms.user_id else terms.actor == event.actor
        # A context can carry its user's rights, and a callback's turn is that of whoever clicks.
        if choice is not None or is_by_maker:
            payload.inherited_context = terms.context
        if choice is not None and terms.user_id not in (None, at.user_id):
            payload.user_id, payload.asked_by = terms.user_id, terms.actor or ""
        return payload

    def fire(self, at: Reception) -> Decision | None:
        """Decide the approval as timed out, or return None if it is not open.

        A timeout's stand-in click has the action's id as its own.
        """
        snapshot = at.turns.load(at.snapshot.conversation, action_id=self.event.id)
        action = decisions.open_action(snapshot)
        decision = action and decisions.decide(at.turns, snapshot, action, at.action_retention)
        return decision and decision._replace(timeouts=())  # Firing removes it.

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        click = build(Click, stored["event"])
        return build(cls, stored["action"] | {"event": click, "user_id": stored["user_id"]})

    def fields(self) -> dict[str, Any]:
        action = {"name": self.name, "data": self.data, "choice": self.choice}
        action |= {"timed_out": True} if self.timed_out else {}
        action |= {} if self.asked_by is None else {"asked_by": self.asked_by}
        return super().fields() | {"action": action}

    @property
    def handler_names(self) -> tuple[str, ...]:
        return (named("on_action", self.name),)

    @property
    def subject(self) -> Action:
        return Action(
            name=self.name,
            data=self.data,
            choice=self.choice,
            actor=None if self.timed_out else self.event.actor,
            click=self.event,
            timed_out=self.timed_out,
        )

    @property
    def speaker(self) -> Speaker:
        speaker = super().speaker
        return speaker if self.asked_by is None else speaker._replace(actor=self.asked_by or None)

    @property
    def decides_approval(self) -> bool:
        return self.choice is not None or self.timed_out

    def describe(self) -> str:
        if self.timed_out:
            return gettext("Timeout: %(name)s") % {"name": self.name}
        names = {"name": self.name, "choice": self.choice or ""}
        return gettext("Click: %(name)s %(choice)s") % names

    def without_actor(self) -> Self:
        return replace(self, event=replace(self.event, actor=None, data=None))


def _is_allowed(click: Click, at: Reception, action: StoredAction, terms: Terms) -> bool:
    is_in_reach = terms.anywhere or click.may_be_in(action.conversation.key)
    if action.conversation.scope != at.snapshot.conversation.scope or not is_in_reach:
        return False
    on_platform = terms.platform in (None, click.platform)
    return terms.allowed is None or (on_platform and click.actor in terms.allowed)

"""The turns of staff: the messages that are kept for them, their replies and their decisions."""

from dataclasses import dataclass
from typing import Self

from chat_state.runtime.events.click import Click, ClickPayload, decision_id
from chat_state.runtime.events.handlers import STAFF_REPLY
from chat_state.runtime.events.message import MessagePayload
from chat_state.runtime.events.notice import Notice, NoticePayload
from chat_state.runtime.events.payload import Outcome, Reception, Speaker
from chat_state.runtime.events.terms import Terms
from chat_state.stores.records import StoredAction


class NotedPayload(MessagePayload):
    """A message for staff. Its turn puts it into the transcript, and calls no handler.

    Only the turn has this kind, so a message can become one without a change to its payload.
    """

    kind = "noted"
    is_message = can_be_cancelled = can_be_forced_out = has_users_handler = False
    only_writes_entry = True


@dataclass(frozen=True, kw_only=True)
class StaffReply(Notice):
    """A reply from the inbox, which a turn posts once. Its data has the arguments of ``reply``."""

    user_id: str | None = None
    """The user who is answered. The reply goes into their history, and is erased with it."""


@dataclass(kw_only=True)
class StaffReplyPayload(NoticePayload):
    kind, marker, event_class = "staff reply", "is_staff_reply", StaffReply
    can_be_cancelled = has_users_handler = False
    is_by_staff = True

    @property
    def handler_names(self) -> tuple[str, ...]:
        return (STAFF_REPLY,)

    def describe(self) -> str:
        return f"{self.event.data['author']}: {self.event.data['content']}"


class StaffDecision(Click):
    """Stands in for a click in ``channel.decide``. Its ``token`` field holds the choice."""


@dataclass(kw_only=True)
class StaffDecisionPayload(ClickPayload):
    """A decision by staff. Its turn runs as a click's, and belongs to the user who was asking."""

    marker, event_class, is_by_staff = "is_by_staff", StaffDecision, True

    @classmethod
    def action_id(cls, event: Click, key_prefix: str) -> str:
        return event.id.removeprefix(decision_id(""))

    @classmethod
    def from_choice(
        cls, event: Click, at: Reception, action: StoredAction, terms: Terms
    ) -> Self | Outcome:
        return cls(
            event=event,
            user_id=terms.user_id,
            inherited_context=terms.context,
            name=action.name,
            data=terms.data,
            choice=event.token,
            asked_by=terms.actor or "",
        )

    @property
    def speaker(self) -> Speaker:
        """The user who asked. Staff can press no button, so callbacks default to that user."""
        speaker = super().speaker
        return speaker._replace(default_allowed=speaker.actor, asks_staff=True)

"""The turns of a conversation that a person has taken over."""

from dataclasses import dataclass

from chat_state.runtime.events.handlers import STAFF_REPLY
from chat_state.runtime.events.message import MessagePayload
from chat_state.runtime.events.notice import Notice, NoticePayload


class NotedPayload(MessagePayload):
    """A message for staff. Its turn puts it into the transcript, and calls no handler.

    Only the turn has this kind, so a message can become one without a change to its payload.
    """

    kind = "noted"
    is_message = can_be_cancelled = can_be_forced_out = has_users_handler = False


@dataclass(frozen=True, kw_only=True)
class StaffReply(Notice):
    """A reply from the inbox, which a turn posts once. Its data has the arguments of ``reply``."""

    user_id: str | None = None
    """Whom it answers. It goes into their history, and so with their erasure."""


@dataclass(kw_only=True)
class StaffReplyPayload(NoticePayload):
    kind, marker, event_class = "staff reply", "is_staff_reply", StaffReply
    can_be_cancelled = has_users_handler = False

    @property
    def handler_names(self) -> tuple[str, ...]:
        return (STAFF_REPLY,)

    def describe(self) -> str:
        return f"{self.event.data['author']}: {self.event.data['content']}"

"""An event as a stored turn holds it."""

from typing import NamedTuple

from chat_state.exceptions import InvalidValue
from chat_state.runtime.events import Action, Click, Message
from chat_state.stores.codec import MAX_BYTES, decode, dump

# Room for ids and field names beside a text or data that is at the limit.
_LIMIT = MAX_BYTES + 128 * 1024


class Payload(NamedTuple):
    subject: Message | Action
    """The handler's second argument."""
    user_id: str | None

    @property
    def event(self) -> Message | Click:
        return self.subject.click if isinstance(self.subject, Action) else self.subject

    def pack(self) -> str:
        fields = {"user_id": self.user_id, "event": vars(self.event)}
        if isinstance(action := self.subject, Action):
            fields["action"] = {"name": action.name, "data": action.data, "choice": action.choice}
        text = dump(fields)
        if len(text) > _LIMIT // 4 and len(text.encode()) > _LIMIT:
            raise InvalidValue("An event's text and data may take at most 8 MiB together as JSON.")
        return text

    @classmethod
    def unpack(cls, text: str) -> "Payload":
        fields = decode(text)
        if "action" not in fields:
            return cls(Message(**fields["event"]), fields["user_id"])
        click = Click(**fields["event"])
        return cls(Action(actor=click.actor, click=click, **fields["action"]), fields["user_id"])

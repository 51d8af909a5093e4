"""An event as a stored turn holds it."""

from collections.abc import Collection
from typing import Any, NamedTuple, TypeVar

from chat_state.exceptions import InvalidValue
from chat_state.runtime.events import Action, Click, Message
from chat_state.stores.codec import MAX_BYTES, decode, dump

T = TypeVar("T", Message, Click, Action)

# Room for ids and field names beside a text or data that is at the limit.
_LIMIT = MAX_BYTES + 128 * 1024


class Payload(NamedTuple):
    """What a handler is called with, and for which user."""

    subject: Message | Action
    """The handler's second argument."""
    user_id: str | None

    @property
    def event(self) -> Message | Click:
        """The event as it was dispatched."""
        return self.subject.click if isinstance(self.subject, Action) else self.subject

    def pack(self) -> str:
        """As JSON."""
        fields = {"user_id": self.user_id, "event": vars(self.event)}
        if isinstance(action := self.subject, Action):
            fields["action"] = {"name": action.name, "data": action.data, "choice": action.choice}
        text = dump(fields)
        if len(text) > _LIMIT // 4 and len(text.encode()) > _LIMIT:
            raise InvalidValue("An event's text and data may take at most 8 MiB together as JSON.")
        return text

    @classmethod
    def unpack(cls, text: str) -> "Payload":
        """Fields that a newer release added are left out."""
        fields = decode(text)
        if "action" not in fields:
            return cls(_build(Message, fields["event"]), fields["user_id"])
        click = _build(Click, fields["event"])
        action = _build(Action, fields["action"] | {"actor": click.actor, "click": click})
        return cls(action, fields["user_id"])


def known_fields(names: Collection[str], stored: dict[str, Any]) -> dict[str, Any]:
    """Those of a stored object's fields that have one of these names."""
    return {name: value for name, value in stored.items() if name in names}


def _build(kind: type[T], stored: dict[str, Any]) -> T:
    return kind(**known_fields(kind.__dataclass_fields__, stored))

"""An event as a stored turn holds it."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

from chat_state.exceptions import InvalidValue
from chat_state.runtime.events import Action, Click, Event, FailedTurn, Message, Timer
from chat_state.stores import damage
from chat_state.stores.codec import MAX_BYTES, decode, dump, encode
from chat_state.stores.records import Turn

T = TypeVar("T", Message, Click, Action, Timer)

Subject = Message | Action | Timer | FailedTurn
"""A handler's second argument."""


class Failure(NamedTuple):
    """How a turn failed, as the turn that reports it keeps that."""

    turn_id: str
    attempt: int
    error: str
    failed_at: float

    @classmethod
    def of(cls, turn: Turn) -> "Failure":
        """From the failed turn's record."""
        return cls(turn.id, turn.attempt, turn.error, turn.failed_at or 0)


class Payload(NamedTuple):
    """What caused a turn, and for which user. With a ``failure``, the turn reports that."""

    cause: Message | Action | Timer
    user_id: str | None
    failure: Failure | None = None
    trace: str = ""
    """The span that caused it."""

    @property
    def event(self) -> Event | Timer:
        """The event as it was dispatched, or the timer."""
        return self.cause.click if isinstance(self.cause, Action) else self.cause

    def subject(self, conversation: str) -> Subject:
        """What the handler is called with."""
        return self.failed(self.failure, conversation) if self.failure else self.cause

    def failed(self, failure: Failure, conversation: str) -> FailedTurn:
        """This payload's turn, having failed so."""
        return FailedTurn(
            turn_id=failure.turn_id,
            conversation=conversation,
            event=self.event,
            user_id=self.user_id,
            attempt=failure.attempt,
            error=failure.error,
            failed_at=datetime.fromtimestamp(failure.failed_at, UTC),
        )

    def pack(self) -> str:
        """As JSON."""
        fields: dict[str, Any] = {"user_id": self.user_id, "event": _fields_of(self.event)}
        if isinstance(action := self.cause, Action):
            fields["action"] = {"name": action.name, "data": action.data, "choice": action.choice}
            fields["action"] |= {"timed_out": True} if action.timed_out else {}
        if isinstance(self.cause, Timer):
            fields["is_timer"] = True
        if self.failure:
            fields["failure"] = self.failure._asdict()
        if self.trace:
            fields["trace"] = self.trace
        return dump(fields)

    @classmethod
    def unpack(cls, text: str) -> "Payload":
        """Fields that a newer release added are left out."""
        with damage.passing_over("The event of a turn"):
            fields = decode(text)
            failure = fields.get("failure")
            failure = failure and Failure(**known_fields(Failure._fields, failure))
            return cls(_cause(fields), fields["user_id"], failure, fields.get("trace", ""))
        raise InvalidValue("The turn's stored event is missing or damaged. Discard the turn.")

    @classmethod
    def for_listing(cls, text: str, turn_id: str, conversation: str) -> "Payload":
        """As ``unpack``, but a damaged event is an empty message, so that its turn is seen."""
        try:
            return cls.unpack(text)
        except InvalidValue:
            return cls(Message(id=turn_id, conversation=conversation), None)


def check_size(event: Event) -> None:
    """Refuse, before any copy is made of it, an event that could not be stored or handled."""
    parts = [event.data, (event.text or None) if isinstance(event, Message) else None]
    if sum(len(encode(part).encode()) for part in parts if part is not None) > MAX_BYTES:
        raise InvalidValue("An event's text and data may take at most 8 MiB together as JSON.")


def known_fields(names: Collection[str], stored: dict[str, Any]) -> dict[str, Any]:
    """Those of a stored object's fields that have one of these names."""
    return {name: value for name, value in stored.items() if name in names}


def _fields_of(event: Event | Timer) -> dict[str, Any]:
    fields = dict(vars(event))
    if earlier := fields.pop("earlier", None):
        fields["earlier"] = [_fields_of(message) for message in earlier]
    return fields


def _message(stored: dict[str, Any]) -> Message:
    return _build(Message, stored | {"earlier": tuple(map(_message, stored.get("earlier", ())))})


def _cause(fields: dict[str, Any]) -> Message | Action | Timer:
    if fields.get("is_timer"):
        return _build(Timer, fields["event"])
    if (action := fields.get("action")) is None:
        return _message(fields["event"])
    click = _build(Click, fields["event"])
    return _build(
        Action, action | {"actor": None if action.get("timed_out") else click.actor, "click": click}
    )


def _build(kind: type[T], stored: dict[str, Any]) -> T:
    return kind(**known_fields(kind.__dataclass_fields__, stored))

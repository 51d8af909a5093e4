"""One class for each kind of event, which knows how it is accepted, stored, routed and merged."""

from typing import get_args

from chat_state.exceptions import InvalidValue
from chat_state.runtime.events.failure import FailurePayload
from chat_state.runtime.events.kinds import KINDS, Event
from chat_state.runtime.events.message import Message, MessagePayload
from chat_state.runtime.events.payload import Payload
from chat_state.runtime.events.staff import NotedPayload
from chat_state.stores import damage
from chat_state.stores.codec import load_json
from chat_state.stores.records import Turn

_STORED: tuple[type[Payload], ...] = (FailurePayload, *KINDS)
_BY_NAME = {kind.kind: kind for kind in _STORED} | {NotedPayload.kind: NotedPayload}


def kind_of(turn: Turn) -> type[Payload]:
    """Return the payload class for a turn's kind. An approval's timeout gives the base class."""
    return _BY_NAME.get(turn.kind, Payload)


def kind_for(event: object) -> type[Payload]:
    for kind in KINDS:
        if kind.is_dispatched and isinstance(event, kind.event_class):
            return kind
    names = [each.__name__ for each in get_args(Event)]
    raise InvalidValue(f"dispatch takes a {' or a '.join(names)}, not {type(event).__name__}.")


def unpack(stored: str) -> Payload:
    with damage.passing_over("The event of a turn"):
        fields = load_json(stored)
        [kind, *_] = (kind for kind in _STORED if kind.marker in fields)
        payload = kind.read(fields)
        payload.trace, payload.inherited_context = fields.get("trace", ""), fields.get("context")
        return payload
    raise InvalidValue("The turn's stored event is missing or damaged. Discard the turn.")


def for_listing(stored: str, turn_id: str = "?", conversation: str = "?") -> Payload:
    """As ``unpack``, but a damaged event is an empty message, so that its turn is seen."""
    try:
        return unpack(stored)
    except InvalidValue:
        return MessagePayload(event=Message(id=turn_id, conversation=conversation), user_id=None)


def can_be_stopped(turn: Turn) -> bool:
    return kind_of(turn).can_be_cancelled or turn.has_acted


def holds_message(turn: Turn) -> bool:
    """Whether the turn's event is a message, either for a handler or for staff."""
    return issubclass(kind_of(turn), MessagePayload)

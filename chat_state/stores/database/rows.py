"""Between records and rows. A record's field is kept in the column of the same name."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, Generic, TypeVar

from django.db.models import BooleanField, Model

from chat_state import models
from chat_state.fields import AnyTextField, MomentField, escape, unescape
from chat_state.stores.records import Conversation, Entry, Head, StoredAction, Turn

R = TypeVar("R", Head, Turn, StoredAction, Entry)

CONVERSATION_COLUMNS = ("conversation_ref", "scope", "channel", "conversation")

_CONVERSATION = slice(-len(CONVERSATION_COLUMNS), None)


def conversation_columns(conversation: Conversation) -> dict[str, Any]:
    return dict(zip(CONVERSATION_COLUMNS, conversation, strict=True))


def conversation_of(row: models.InConversation) -> Conversation:
    return Conversation(*(getattr(row, name) for name in CONVERSATION_COLUMNS))


def seconds(moment: datetime | None) -> float | None:
    return None if moment is None else moment.timestamp()


class Layout(Generic[R]):
    """The columns of one kind of record.

    The ORM escapes text and gives datetimes. SQL of our own does neither, hence two ways each.
    """

    def __init__(self, kind: type[R], model: type[Model]) -> None:
        self._kind: type[R] = kind
        self._model = model
        self.fields = tuple(f for f in kind._fields if f not in ("conversation", "unknown"))
        self.columns = self.fields + CONVERSATION_COLUMNS * ("conversation" in kind._fields)
        self._is_in_conversation = "conversation" in kind._fields
        self._own: slice = slice(
            self._is_in_conversation, self._is_in_conversation + len(self.fields)
        )
        self._texts, self._moments, self._flags = map(
            self._of_type, (AnyTextField, MomentField, BooleanField)
        )

    def for_orm(self, record: R) -> dict[str, Any]:
        return dict(zip(self.columns, self._values(record), strict=True))

    def for_sql(self, record: R) -> dict[str, Any]:
        values = _converted(self._values(record), self._texts, escape)
        return dict(zip(self.columns, values, strict=True))

    def from_orm(self, row: Iterable[Any]) -> R:
        return self._build(_converted(list(row), self._moments, seconds))

    def from_sql(self, row: Iterable[Any]) -> R:
        values = _converted(list(row), self._texts, unescape)
        return self._build(_converted(values, self._flags, bool))

    def _values(self, record: R) -> list[Any]:
        conversation: Any = record[0] if self._is_in_conversation else ()
        fields: tuple[Any, ...] = record
        return [*fields[self._own], *conversation]

    def _build(self, values: list[Any]) -> R:
        if self._is_in_conversation:
            values = [Conversation._make(values[_CONVERSATION]), *values[: _CONVERSATION.start]]
        return self._kind(*values)

    def _of_type(self, kind: type) -> list[int]:
        fields = map(self._model._meta.get_field, self.columns)
        return [at for at, field in enumerate(fields) if isinstance(field, kind)]


def _converted(values: list[Any], places: list[int], convert: Callable[[Any], Any]) -> list[Any]:
    for at in places:
        values[at] = convert(values[at])
    return values


HEAD = Layout(Head, models.Conversation)
TURN = Layout(Turn, models.Turn)
ACTION = Layout(StoredAction, models.Action)
ENTRY = Layout(Entry, models.TranscriptEntry)

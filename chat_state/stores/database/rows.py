"""Between records and rows. A record's field is kept in the column of the same name."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, Generic, TypeVar

from django.db.models import BooleanField, Model

from chat_state import models
from chat_state.fields import AnyTextField, MomentField, escape, unescape
from chat_state.stores.records import Conversation, Entry, Head, StoredAction, Turn

R = TypeVar("R", Head, Turn, StoredAction, Entry)

CONVERSATION_COLUMNS = ("conversation_ref", "scope", "channel", "conversation")


def conversation_columns(conversation: Conversation) -> dict[str, Any]:
    """The columns that say which conversation a row is in."""
    return dict(zip(CONVERSATION_COLUMNS, conversation, strict=True))


def conversation_of(row: models.InConversation) -> Conversation:
    """The conversation that a model instance is in."""
    return Conversation(*(getattr(row, name) for name in CONVERSATION_COLUMNS))


def seconds(moment: datetime | None) -> float | None:
    """A ``MomentField``'s value as a record has it."""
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
        self._texts = self._of_type(AnyTextField)
        self._from_orm = dict.fromkeys(self._of_type(MomentField), seconds)
        self._from_sql = dict.fromkeys(self._texts, unescape) | dict.fromkeys(
            self._of_type(BooleanField), bool
        )

    def for_orm(self, record: R) -> dict[str, Any]:
        """The record by column."""
        values: dict[str, Any] = {name: getattr(record, name) for name in self.fields}
        if isinstance(record, Head):
            return values
        return values | conversation_columns(record.conversation)

    def for_sql(self, record: R) -> dict[str, Any]:
        """The record by column, as parameters."""
        values = self.for_orm(record)
        return values | {name: escape(values[name]) for name in self._texts}

    def from_orm(self, row: Iterable[Any]) -> R:
        """From ``values_list(*columns)``."""
        return self._build(row, self._from_orm)

    def from_sql(self, row: Iterable[Any]) -> R:
        """From a cursor's values of ``columns``."""
        return self._build(row, self._from_sql)

    def _build(self, row: Iterable[Any], converters: Mapping[str, Callable[[Any], Any]]) -> R:
        values = dict(zip(self.columns, row, strict=True))
        for name, convert in converters.items():
            values[name] = convert(values[name])
        if "conversation" in values:
            values["conversation"] = Conversation(*map(values.pop, CONVERSATION_COLUMNS))
        return self._kind(**values)

    def _of_type(self, kind: type) -> list[str]:
        return [
            name for name in self.columns if isinstance(self._model._meta.get_field(name), kind)
        ]


HEAD = Layout(Head, models.Conversation)
TURN = Layout(Turn, models.Turn)
ACTION = Layout(StoredAction, models.Action)
ENTRY = Layout(Entry, models.TranscriptEntry)

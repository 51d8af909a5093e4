"""Between records and the columns that hold them."""

from typing import Any

from chat_state.models import InConversation
from chat_state.stores.database.queries import plain
from chat_state.stores.records import Conversation, StoredAction, Turn

TURN_COLUMNS = Turn._fields[1:]
ACTION_COLUMNS = StoredAction._fields[1:]
DECISION_COLUMNS = ("expires_at", "choice", "decided_by", "decider_ref", "decided_at")
PLACE_COLUMNS = ("conversation_ref", "scope", "channel", "conversation")


def place(conversation: Conversation) -> dict[str, Any]:
    return dict(zip(PLACE_COLUMNS, conversation, strict=True))


def place_of(row: InConversation) -> Conversation:
    return Conversation(row.conversation_ref, row.scope, row.channel, row.conversation)


def columns(record: Turn | StoredAction, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def to_turn(row: tuple[Any, ...]) -> Turn:
    """From ``TURN_COLUMNS`` followed by ``PLACE_COLUMNS``."""
    return Turn(Conversation(*row[-4:]), *plain(row[:-4]))


def to_action(row: tuple[Any, ...]) -> StoredAction:
    return StoredAction(Conversation(*row[-4:]), *plain(row[:-4]))

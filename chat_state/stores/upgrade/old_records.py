"""Turns the JSON records of formats 1 to 3 into current writes. Content is left as it is."""

from typing import Any

from chat_state.fields import escape, unescape
from chat_state.stores import format_1
from chat_state.stores.backend import Put
from chat_state.stores.ids import nonce
from chat_state.stores.kinds import HEAD, STATE, STEP
from chat_state.stores.records import Conversation
from chat_state.stores.schema import CONVERSATION_FIELDS, Kind, Row


def row(kind: Kind[Any], stored: Any, **extra: Any) -> Row:
    """An old record as a row. Format 1 stored arrays, later ones objects without default values."""
    fields = format_1.by_name(kind.name, stored) if isinstance(stored, list) else {**stored}
    fields |= extra | {"wait_queue": fields.get("line", "")}
    if "conversation" in fields:
        fields.update(zip(CONVERSATION_FIELDS, fields["conversation"], strict=True))
    fields = kind.blank | kind.record._field_defaults | fields
    return {
        name: escape(fields[name]) if name in kind.text else fields[name] for name in kind.blank
    }


def conversation_of(converted: Row) -> Conversation:
    return Conversation(*(unescape(converted[name]) for name in CONVERSATION_FIELDS))


def head(conversation: Conversation, stored: Any, **extra: Any) -> Put:
    return Put(HEAD, row(HEAD, stored, **conversation._asdict(), **extra))


def step(turn_id: str, id_: str, stored: str) -> Put:
    is_encrypted = stored.startswith('{"chat_state:encrypted":')
    value = stored if is_encrypted else format_1.converted_step(stored) or stored
    return Put(STEP, {"id": id_, "turn_id": turn_id, "value": value})


def of_thread(kind: Kind[Any], conversation: Conversation, active_at: float, **value: str) -> Put:
    """The write for a conversation's state or subscription."""
    own = value | {"tag": nonce()} if kind is STATE else {}
    return Put(kind, row(kind, conversation._asdict(), active_at=active_at, **own))

"""Records from the plain arrays in which stores read them."""

from typing import Any

from chat_state.stores.records import Conversation, Entry, EntryQuery, StoredAction, Turn


def unpack_turn(fields: list[Any]) -> Turn:
    return Turn(Conversation(*fields[0]), *fields[1:])


def unpack_action(fields: list[Any]) -> StoredAction:
    return StoredAction(Conversation(*fields[0]), *fields[1:])


def unpack_entry(fields: list[Any]) -> Entry:
    return Entry(Conversation(*fields[0]), *fields[1:])


def unpack_page(query: EntryQuery, rows: list[list[Any]]) -> list[Entry]:
    """From rows of a conversation's id and key, then the fields from ``role`` on."""
    (scope, channel), user_ref = query.scope, query.scope.user_ref(query.user_id)
    return [
        Entry(Conversation(ref, scope, channel, key), query.user_id, user_ref, *rest)
        for ref, key, *rest in rows
    ]

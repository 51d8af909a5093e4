"""Withdraws the open approvals of the answers that an edit or a Regenerate replaces."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from chat_state.exceptions import MissingKey
from chat_state.runtime.effects.entries import reply_view_in, turn_of
from chat_state.runtime.events import decisions
from chat_state.runtime.events.terms import Terms
from chat_state.runtime.setup import Setup
from chat_state.stores import tokens
from chat_state.stores.codec import load_json
from chat_state.stores.records import Conversation, Entry, StoredAction


def withdraw(
    setup: Setup, where: Conversation, turn_ids: Collection[str], entries: Sequence[Entry]
) -> None:
    """Revoke the open approvals of these whole turns, and those that belong to these entries.

    An approval belongs to an entry that both shows it and comes from the turn that made it. If it
    is no older than the first message among the entries, one of those conditions is enough.
    """
    since = min((entry.created_at for entry in entries if entry.role == "user"), default=0)
    writers = {*map(turn_of, entries)} - {""}
    prefix, turns = setup.store.key_prefix, setup.turns
    asked = {
        (tokens.action_id(prefix, token), turn_of(entry))
        for entry in entries
        if entry.data
        for token in reply_view_in(load_json(entry.data)).get("tokens", ())
    }
    shown = {id_ for id_, _ in asked}

    def is_replaced(action: StoredAction) -> bool:
        with suppress(MissingKey):  # Then nobody can decide it either.
            if (terms := Terms.unpack(action.terms)) and terms.is_approval:
                if terms.turn in turn_ids or (action.id, terms.turn) in asked:
                    return True
                return (action.id in shown or terms.turn in writers) and action.created_at >= since
        return False

    for action in [*filter(is_replaced, setup.storage.actions.open_in(where))]:
        turns.transact(where, lambda now: (None, decisions.revoke(turns, now)), action_id=action.id)

"""Which conversations a channel has stored anything for, and the erasure of one."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from chat_state.exceptions import InvalidValue
from chat_state.runtime.effects.lease import tell_holder
from chat_state.runtime.engine import transitions
from chat_state.runtime.engine.admission import early_edit_key
from chat_state.runtime.events.fields import optional_identifier
from chat_state.runtime.setup import Setup
from chat_state.stores import StateStore
from chat_state.stores.arguments import MAX_SECONDS
from chat_state.stores.chat import upkeep
from chat_state.stores.kinds import (
    ACTION,
    CHAT,
    ENTRY,
    FILE,
    HEAD,
    KINDS,
    OWNER,
    STATE,
    SUBSCRIPTION,
    TURN,
)
from chat_state.stores.outbox import Outbox
from chat_state.stores.records import Change, Conversation, EntryQuery, Scope, Snapshot, Turn
from chat_state.stores.schema import Kind
from chat_state.stores.storage import Storage

# These kinds are erased last, so that an erasure which is cut short can be repeated.
_LAST: tuple[Kind[Any], ...] = (CHAT, HEAD, OWNER)


def keys(setup: Setup, prefix: str, user_id: str | None) -> Iterator[str]:
    """The keys of the channel's or one user's conversations that start with ``prefix``.

    Each comes once. It is safe to erase the conversations while iterating.
    """
    if not isinstance(prefix, str):
        raise InvalidValue(f"prefix must be a string, not {type(prefix).__name__}.")
    user_id = optional_identifier(user_id, "user_id")
    found = _all(setup) if user_id is None else keys_of_user(setup.storage, setup.scope, user_id)
    seen = set[str]()

    def is_new(key: str) -> bool:
        was_seen = key in seen
        seen.add(key)
        return not was_seen

    return (key for key in found if key.startswith(prefix) and is_new(key))


def _all(setup: Setup) -> Iterator[str]:
    storage, scope = setup.storage, setup.scope
    yield from upkeep.conversation_keys(storage.backend, scope)
    yield from (each.key for each in storage.turns.due([scope], within=2 * MAX_SECONDS))
    yield from (turn.conversation.key for turn in storage.turns.failed(scope))


def keys_of_user(
    storage: Storage, scope: Scope, user_id: str, most_entries: int | None = None
) -> Iterator[str]:
    """Yield the keys of the conversations that hold a user's data. A key may repeat."""
    ref = scope.user_ref(user_id)
    entries = islice(storage.transcripts.find(EntryQuery(scope, user_id)), most_entries)
    for records in (entries, storage.turns.of_user(ref), storage.actions.of_user(ref)):
        yield from (record.conversation.key for record in records)
    yield from (each.key for each in storage.owners.conversations_of(ref))


def erase(store: StateStore, conversation: Conversation) -> dict[str, int]:
    """Delete all that is stored for the conversation, and count each kind."""
    storage = store.storage
    Outbox(store).erase(conversation.scope, conversation_ref=conversation.id)
    erase_kinds = partial(upkeep.erase_conversation, storage.backend, conversation)
    # Actions go before the turns, so that no click adds one, and again once no turn can add any.
    counts = erase_kinds([ACTION])
    turns = _erase_turns(store, conversation)
    counts[FILE] = storage.files.erase(conversation)
    counts += erase_kinds(kind for kind in KINDS if kind not in (TURN, FILE, *_LAST))
    erase_kinds(_LAST)
    return {
        "states": counts.pop(STATE, 0),
        "subscriptions": counts.pop(SUBSCRIPTION, 0),
        "turns": sum(turn.status not in ("pending", "backup") for turn in turns),
        "timers": sum(turn.status == "pending" for turn in turns),
        "actions": counts.pop(ACTION, 0),
        "transcripts": counts.pop(ENTRY, 0),
    } | {kind.name: count for kind, count in counts.items()}


def _erase_turns(store: StateStore, conversation: Conversation) -> list[Turn]:
    turns = store.storage.turns

    def decide(snapshot: Snapshot) -> tuple[list[Turn], Change | None]:
        for turn_id in snapshot.head.early_edits.split():
            store.delete(early_edit_key(turn_id))
        ended = turns.all_in(conversation)
        writes = transitions.hand_back(transitions.finish(snapshot, ended, []))
        return ended, writes if ended or snapshot.head.staff_ref else None

    ended = turns.transact(conversation, decide)
    for turn in ended:
        tell_holder(turn.owner)
    return ended

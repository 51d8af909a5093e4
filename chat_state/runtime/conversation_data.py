"""Which conversations a channel has stored anything for, and the erasure of one."""

from collections.abc import Iterator

from chat_state.exceptions import InvalidValue
from chat_state.runtime import transcripts
from chat_state.runtime.events import optional_identifier
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import operations
from chat_state.stores import StateStore
from chat_state.stores.arguments import MAX_SECONDS
from chat_state.stores.records import Conversation, EntryQuery


def keys(setup: Setup, prefix: str, user_id: str | None) -> Iterator[str]:
    """Each once. It is safe to erase them while iterating."""
    if not isinstance(prefix, str):
        raise InvalidValue(f"prefix must be a string, not {type(prefix).__name__}.")
    user_id = optional_identifier(user_id, "user_id")
    found, seen = _all(setup) if user_id is None else _of_user(setup, user_id), set[str]()

    def is_new(key: str) -> bool:
        was_seen = key in seen
        seen.add(key)
        return not was_seen

    return (key for key in found if key.startswith(prefix) and is_new(key))


def _all(setup: Setup) -> Iterator[str]:
    storage, scope = setup.store.storage, setup.scope
    for part in (storage.threads, storage.transcripts, storage.actions):
        yield from part.conversations(scope)
    yield from (each.key for each in storage.turns.due([scope], within=2 * MAX_SECONDS))
    yield from (turn.conversation.key for turn in storage.turns.failed(scope))


def _of_user(setup: Setup, user_id: str) -> Iterator[str]:
    storage, ref = setup.store.storage, setup.scope.user_ref(user_id)
    entries = transcripts.read(setup.store, EntryQuery(setup.scope, user_id))
    for records in (entries, storage.turns.of_user(ref), storage.actions.of_user(ref)):
        yield from (record.conversation.key for record in records)


def erase(store: StateStore, conversation: Conversation) -> dict[str, int]:
    """Delete all that is stored for it, and count each kind."""
    storage = store.storage
    # Actions go before the turns, so that no click adds one, and again once no turn can add any.
    actions = storage.actions.erase_conversation(conversation)
    turns = operations.erase_all(storage.turns, conversation)
    actions += storage.actions.erase_conversation(conversation)
    states, subscriptions = storage.threads.erase_conversation(conversation)
    timers = sum(turn.status == "pending" for turn in turns)
    return {
        "states": states,
        "subscriptions": subscriptions,
        "turns": len(turns) - timers,
        "timers": timers,
        "actions": actions,
        "transcripts": storage.transcripts.erase_conversation(conversation),
    }

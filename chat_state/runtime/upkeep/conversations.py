"""Which conversations a channel has stored anything for, and the erasure of one."""

from collections.abc import Iterator

from chat_state.exceptions import InvalidValue
from chat_state.runtime.effects.lease import tell_holder
from chat_state.runtime.engine import dependents, owners, transitions
from chat_state.runtime.engine.admission import early_edit_key
from chat_state.runtime.events.fields import optional_identifier
from chat_state.runtime.setup import Setup
from chat_state.stores import StateStore
from chat_state.stores.arguments import MAX_SECONDS
from chat_state.stores.records import Change, Conversation, EntryQuery, Snapshot, Turn
from chat_state.stores.turn_storage import TurnStorage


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
    storage, scope = setup.storage, setup.scope
    for part in (storage.threads, storage.transcripts, storage.actions):
        yield from part.conversations(scope)
    yield from (each.key for each in storage.turns.due([scope], within=2 * MAX_SECONDS))
    yield from (turn.conversation.key for turn in storage.turns.failed(scope))


def _of_user(setup: Setup, user_id: str) -> Iterator[str]:
    storage, ref = setup.storage, setup.scope.user_ref(user_id)
    entries = storage.transcripts.find(EntryQuery(setup.scope, user_id))
    for records in (entries, storage.turns.of_user(ref), storage.actions.of_user(ref)):
        yield from (record.conversation.key for record in records)
    yield from (each.key for each in owners.conversations_of(storage.threads, setup.scope, ref))


def erase(store: StateStore, conversation: Conversation, owner_ref: str = "") -> dict[str, int]:
    """Delete all that is stored for it, and count each kind."""
    storage = store.storage
    for turn_id in storage.turns.load(conversation).head.early_edits.split():
        store.delete(early_edit_key(turn_id))
    # Actions go before the turns, so that no click adds one, and again once no turn can add any.
    actions = storage.actions.erase_conversation(conversation)
    turns = _erase_turns(storage.turns, conversation)
    actions += storage.actions.erase_conversation(conversation)
    states, subscriptions = storage.threads.erase_conversation(conversation)
    entries = storage.transcripts.erase_conversation(conversation)
    storage.turns.remove_idle_head(conversation)
    owners.forget(storage.threads, conversation, owner_ref)  # Last, so that it can be done again.
    timers = sum(turn.status == "pending" for turn in turns)
    return {
        "states": states,
        "subscriptions": subscriptions,
        "turns": sum(turn.status not in ("pending", "backup") for turn in turns),
        "timers": timers,
        "actions": actions,
        "transcripts": entries,
    }


def _erase_turns(turns: TurnStorage, conversation: Conversation) -> list[Turn]:
    def decide(snapshot: Snapshot) -> tuple[list[Turn], Change | None]:
        failed = (t for t in turns.failed(conversation.in_scope) if t.conversation == conversation)
        found = [*turns.unfinished(conversation), *turns.by_due_time(conversation), *failed]
        ended = list({t.id: t for t in (*found, *dependents.dependents_of(turns, found))}.values())
        return ended, transitions.finish(snapshot, ended, []) if ended else None

    ended = turns.transact(conversation, decide)
    for turn in ended:
        tell_holder(turn.owner)
    return ended

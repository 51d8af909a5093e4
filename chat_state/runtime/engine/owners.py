"""Which conversations are one user's alone.

It is kept, both ways, as the state of conversations in channels that no user can name.
"""

from chat_state.stores.codec import dump, load_json
from chat_state.stores.ids import digest
from chat_state.stores.records import Conversation, Fence, Scope
from chat_state.stores.storage import ThreadStorage


def _owned_by(user_ref: str) -> Scope:
    return Scope(digest(user_ref, "private conversations"), "")


def _owner_of(conversation: Conversation) -> Conversation:
    return Scope(digest(conversation.scope, "owners"), "").conversation(conversation.id)


def note(threads: ThreadStorage, conversation: Conversation, user_ref: str, fence: Fence) -> None:
    if load_json(threads.state(_owner_of(conversation)) or "null") != user_ref:
        threads.save_state(fence, _owned_by(user_ref).conversation(conversation.key), "true", None)
        threads.save_state(fence, _owner_of(conversation), dump(user_ref), None)


def conversations_of(threads: ThreadStorage, scope: Scope, user_ref: str) -> list[Conversation]:
    return [*map(scope.conversation, sorted({*threads.conversations(_owned_by(user_ref))}))]


def forget(threads: ThreadStorage, conversation: Conversation, user_ref: str = "") -> None:
    stored = threads.state(_owner_of(conversation))
    threads.erase_conversation(_owner_of(conversation))
    for ref in filter(None, {user_ref, stored and load_json(stored)}):
        threads.erase_conversation(_owned_by(ref).conversation(conversation.key))

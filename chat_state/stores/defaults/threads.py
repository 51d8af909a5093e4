from collections.abc import Iterator

from chat_state.stores.defaults.fence import pass_fence
from chat_state.stores.defaults.index import Index, found_in
from chat_state.stores.defaults.journal import Journaled, Transaction
from chat_state.stores.ids import state_tag
from chat_state.stores.records import Conversation, Fence, Scope
from chat_state.stores.storage import ThreadStorage


def _counts(tx: Transaction, conversation: Conversation) -> tuple[int, int]:
    state, subscribed = (tx.get(kind, conversation.id) for kind in ("state", "subscribed"))
    return int(bool(state)), int(bool(subscribed))


def list_thread(tx: Transaction, conversation: Conversation, *, touch: bool = False) -> None:
    """A conversation is in its channel's index for as long as it has a state or a subscription."""
    index = Index(tx, "threads in", conversation.scope)
    if not any(_counts(tx, conversation)):
        index.remove(conversation.id)
        tx.delete("thread", conversation.id)
    elif touch or tx.get("thread", conversation.id) is None:
        index.add(conversation.id)
        tx.put(("thread", conversation.id), [conversation.key, tx.now])


def _is_idle(tx: Transaction, conversation_id: str, idle_for: float) -> bool:
    _, touched = tx.get("thread", conversation_id) or ("", 0)
    return not idle_for or touched <= tx.now - idle_for


class Threads(Journaled, ThreadStorage):
    def state(self, conversation: Conversation) -> str | None:
        with self._journal.transaction() as tx:
            value: str | None = tx.get("state", conversation.id)
            return value

    def save_state(
        self, fence: Fence | None, conversation: Conversation, value: str | None, seen: str | None
    ) -> bool:
        with self._journal.transaction() as tx:
            pass_fence(tx, fence)
            if seen is not None and seen != state_tag(tx.get("state", conversation.id)):
                tx.roll_back()
                return False
            tx.put(("state", conversation.id), value)
            list_thread(tx, conversation)
            return True

    def is_subscribed(self, conversation: Conversation) -> bool:
        with self._journal.transaction() as tx:
            return bool(tx.get("subscribed", conversation.id))

    def set_subscribed(self, fence: Fence | None, conversation: Conversation, on: bool) -> None:
        with self._journal.transaction() as tx:
            pass_fence(tx, fence)
            tx.put(("subscribed", conversation.id), on or None)
            list_thread(tx, conversation)

    def touch(self, conversation: Conversation) -> None:
        with self._journal.transaction() as tx:
            list_thread(tx, conversation, touch=True)

    def conversations(self, scope: Scope, idle_for: float = 0) -> Iterator[str]:
        def key_if_idle(tx: Transaction, id_: str) -> str | None:
            return tx.get("thread", id_)[0] if _is_idle(tx, id_, idle_for) else None

        return found_in(self._journal, ("threads in", scope.id), key_if_idle)

    def erase_conversation(
        self, conversation: Conversation, idle_for: float = 0
    ) -> tuple[int, int]:
        with self._journal.transaction() as tx:
            if not _is_idle(tx, conversation.id, idle_for):
                return 0, 0
            counts = _counts(tx, conversation)
            tx.delete("state", conversation.id)
            tx.delete("subscribed", conversation.id)
            list_thread(tx, conversation)
            return counts

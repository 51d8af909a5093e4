from chat_state.stores.defaults.fence import pass_fence
from chat_state.stores.defaults.journal import Journaled
from chat_state.stores.ids import state_tag
from chat_state.stores.records import Conversation, Fence
from chat_state.stores.storage import ThreadStorage


class Threads(Journaled, ThreadStorage):
    """``ThreadStorage`` on the journal."""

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
            return True

    def is_subscribed(self, conversation: Conversation) -> bool:
        with self._journal.transaction() as tx:
            return bool(tx.get("subscribed", conversation.id))

    def set_subscribed(self, fence: Fence | None, conversation: Conversation, on: bool) -> None:
        with self._journal.transaction() as tx:
            pass_fence(tx, fence)
            tx.put(("subscribed", conversation.id), on or None)

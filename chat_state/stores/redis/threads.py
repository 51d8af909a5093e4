from chat_state.stores.ids import state_tag
from chat_state.stores.records import Conversation, Fence
from chat_state.stores.redis.client import OnClient
from chat_state.stores.storage import ThreadStorage


class Threads(OnClient, ThreadStorage):
    """A key for each conversation's state, and one for its subscription."""

    def state(self, conversation: Conversation) -> str | None:
        value = self._client.send("HGET", f"{self._prefix}state:{conversation.id}", "value")
        return value and str(value.decode())

    def save_state(
        self, fence: Fence | None, conversation: Conversation, value: str | None, seen: str | None
    ) -> bool:
        arguments = [conversation.id, value, state_tag(value), *([] if seen is None else [seen])]
        return bool(self._client.run_fenced("save_state", fence, *arguments))

    def is_subscribed(self, conversation: Conversation) -> bool:
        return bool(self._client.send("EXISTS", f"{self._prefix}subscribed:{conversation.id}"))

    def set_subscribed(self, fence: Fence | None, conversation: Conversation, on: bool) -> None:
        self._client.run_fenced("set_subscribed", fence, conversation.id, "on" if on else "")

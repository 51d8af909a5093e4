from collections.abc import Iterator

from chat_state.stores.codec import decode
from chat_state.stores.ids import state_tag
from chat_state.stores.records import Conversation, Fence, Scope
from chat_state.stores.redis.client import OnClient, named
from chat_state.stores.storage import ThreadStorage


class Threads(OnClient, ThreadStorage):
    """A key for each conversation's state, and one for its subscription."""

    def state(self, conversation: Conversation) -> str | None:
        value = self._client.send("HGET", f"{self._prefix}state:{conversation.id}", "value")
        return value and str(value.decode())

    def save_state(
        self, fence: Fence | None, conversation: Conversation, value: str | None, seen: str | None
    ) -> bool:
        arguments = [
            *named(conversation),
            value,
            state_tag(value),
            *([] if seen is None else [seen]),
        ]
        return bool(self._client.run_fenced("save_state", fence, *arguments))

    def is_subscribed(self, conversation: Conversation) -> bool:
        return bool(self._client.send("EXISTS", f"{self._prefix}subscribed:{conversation.id}"))

    def set_subscribed(self, fence: Fence | None, conversation: Conversation, on: bool) -> None:
        self._client.run_fenced("set_subscribed", fence, *named(conversation), "on" if on else "")

    def touch(self, conversation: Conversation) -> None:
        self._client.run_fenced("thread_touch", None, *named(conversation))

    def conversations(self, scope: Scope, idle_for: float = 0) -> Iterator[str]:
        cutoff = self._client.now() - idle_for
        listed = self._client.listed("ZSCAN", f"threads-in:{scope.id}")
        return (decode(key) for key, touched in listed if float(touched) <= cutoff)

    def erase_conversation(
        self, conversation: Conversation, idle_for: float = 0
    ) -> tuple[int, int]:
        return divmod(
            self._client.run_fenced("thread_erase", None, *named(conversation), idle_for), 2
        )

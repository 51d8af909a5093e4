"""``chat-sdk`` on our stores. Its own dispatcher runs, so our turn guarantees do not apply."""

from chat_state.contrib.chat_sdk.adapter import DjangoStateAdapter
from chat_state.contrib.chat_sdk.views import webhook_view

__all__ = ["DjangoStateAdapter", "webhook_view"]

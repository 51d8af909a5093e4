"""Remembers deleted threads.

Slack accepts a post for a thread that is gone, and shows it in the channel.
"""

from typing import Any

from chat_state import Channel
from chat_state.contrib.platforms import REDELIVERY_WINDOW, store_key


def note(channel: Channel[Any], conversation: str) -> None:
    channel.store.set(_key(channel, conversation), True, REDELIVERY_WINDOW)


def has(channel: Channel[Any], conversation: str) -> bool:
    return bool(channel.store.get(_key(channel, conversation)))


def _key(channel: Channel[Any], conversation: str) -> str:
    return store_key("slack:deleted", channel.name, conversation)

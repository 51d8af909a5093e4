"""Remembers deleted threads.

Slack accepts a post for a thread that is gone, and shows it in the channel.
"""

from typing import Any

from chat_state import Channel
from chat_state.contrib.platforms import REDELIVERY_WINDOW, store_key


def note(channel: Channel[Any], conversation: str, stray: str = "") -> None:
    """``stray`` is the id of a post that has landed in the channel, and has yet to be deleted."""
    channel.store.set(_key(channel, conversation), stray, REDELIVERY_WINDOW)


def find(channel: Channel[Any], conversation: str) -> str | None:
    """None if the thread is not known to be deleted, and otherwise its note's ``stray``."""
    stray: str | None = channel.store.get(_key(channel, conversation))
    return stray


def _key(channel: Channel[Any], conversation: str) -> str:
    return store_key("slack:deleted", channel.name, conversation)

"""A conversation's key, which is also all that a reply needs to find it."""

import re
from typing import Any, NamedTuple

from chat_state.exceptions import InvalidValue

_KEY = re.compile(r"telegram:[^:]*:(-?\d+)(?::(\d+))?(?::direct:(\d+))?(?::business:(.+))?", re.S)


class Address(NamedTuple):
    """Where a Telegram conversation is. The fields are named as ``sendMessage`` names them."""

    chat_id: int
    message_thread_id: int | None = None
    direct_messages_topic_id: int | None = None
    business_connection_id: str | None = None

    def key(self, bot: str) -> str:
        """Return the conversation's key.

        The bot is in the key because a private chat has the same id for every bot.
        """
        parts = zip(("", "", "direct:", "business:"), self, strict=True)
        return ":".join(["telegram", bot, *(f"{mark}{part}" for mark, part in parts if part)])

    @classmethod
    def of(cls, key: str) -> "Address":
        if not (found := _KEY.fullmatch(key)):
            raise InvalidValue(
                "This conversation's key was not made by chat_state.contrib.telegram."
            )
        numbers: list[Any] = [part and int(part) for part in found.groups()[:3]]
        return cls._make([*numbers, found[4]])


def bot_of(key: str) -> str:
    return key.split(":")[1]


def bot_name(username: str | None) -> str:
    return (username or "").strip().removeprefix("@").lower()

"""What a channel is given, what its handlers get, and what ``dispatch`` answers."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

from chat_state.exceptions import InvalidValue
from chat_state.stores.arguments import Duration, check_key, optional_seconds

_LABEL = re.compile(r"[!-~]([ -~]{0,62}[!-~])?")


class Outcome(StrEnum):
    """What ``dispatch`` did with an event. Each member equals its value."""

    HANDLED = "handled"
    QUEUED = "queued"
    DUPLICATE = "duplicate"
    DROPPED = "dropped"
    IGNORED = "ignored"
    FORBIDDEN = "forbidden"
    EXPIRED = "expired"
    ALREADY_DECIDED = "already_decided"


def identifier(value: object, name: str) -> str:
    """Platforms and primary keys give numbers and UUIDs, which mean the same as their text."""
    if isinstance(value, int | UUID) and not isinstance(value, bool):
        value = str(value)
    return check_key(value, name)


def optional_identifier(value: object, name: str) -> str | None:
    return None if value is None or value == "" else identifier(value, name)


def label(value: object, name: str) -> str:
    if not isinstance(value, str) or not _LABEL.fullmatch(value):
        raise InvalidValue(f"{name} must be a name of 1 to 64 printable ASCII characters.")
    return str.__str__(value)


def check_text(text: object) -> str:
    if not isinstance(text, str):
        raise InvalidValue(f"text must be a string, not {type(text).__name__}.")
    return str.__str__(text)


def _clean(event: "Event") -> None:
    kind = type(event).__name__
    vars(event).update(
        id=identifier(event.id, f"{kind}.id"),
        conversation=identifier(event.conversation, f"{kind}.conversation"),
        actor=optional_identifier(event.actor, f"{kind}.actor"),
        platform=label(event.platform, f"{kind}.platform"),
        dedup_ttl=optional_seconds(event.dedup_ttl, f"{kind}.dedup_ttl"),
    )


@dataclass(frozen=True, kw_only=True)
class Message:
    """What someone wrote. The same platform, conversation and id make it the same event."""

    id: str
    conversation: str
    text: str = ""
    actor: str | None = None
    platform: str = "web"
    is_mention: bool = False
    """True for direct messages too."""
    data: Any = None
    dedup_ttl: Duration | None = None
    """How long the platform may redeliver. The longer of this and the channel's holds."""
    earlier: tuple["Message", ...] = ()
    """The other messages of its burst, and those of a turn that it interrupted, oldest first."""

    def __post_init__(self) -> None:
        _clean(self)
        vars(self).update(text=check_text(self.text), is_mention=bool(self.is_mention))
        if not isinstance(self.earlier, tuple) or not all(
            isinstance(m, Message) for m in self.earlier
        ):
            raise InvalidValue("Message.earlier must be a tuple of messages.")


@dataclass(frozen=True, kw_only=True)
class Click:
    """A press of a button that carries one of our tokens."""

    id: str
    conversation: str
    token: str = field(repr=False)
    actor: str | None
    platform: str = "web"
    data: Any = None
    dedup_ttl: Duration | None = None
    is_partial: bool = False
    """Whether the platform told only the start of the conversation's key, up to a colon."""

    def __post_init__(self) -> None:
        _clean(self)
        check_key(self.token, "Click.token")

    def may_be_in(self, conversation: str) -> bool:
        """Whether what the platform told agrees with this key."""
        is_start = self.is_partial and conversation.startswith(f"{self.conversation}:")
        return is_start or conversation == self.conversation


@dataclass(frozen=True, kw_only=True)
class Action:
    """A click on a callback or an approval, with what was stored behind the token."""

    name: str
    data: Any
    choice: str | None
    """None for a callback, and after a timeout."""
    actor: str | None
    click: Click
    """After a timeout, a stand-in with the conversation and platform, and no data."""
    timed_out: bool = False


@dataclass(frozen=True, kw_only=True)
class Timer:
    """What ``thread.schedule`` was given, and whose turn that was."""

    name: str
    data: Any
    key: str | None
    conversation: str
    actor: str | None
    platform: str


class Speaker(NamedTuple):
    """Whose turn it is."""

    user_id: str | None
    actor: str | None
    platform: str | None


Event: TypeAlias = Message | Click


@dataclass(frozen=True)
class FailedTurn:
    """A turn that has ended as failed, and waits for ``retry`` or ``discard``."""

    turn_id: str
    conversation: str
    event: Event | Timer
    user_id: str | None
    attempt: int
    error: str
    """The traceback."""
    failed_at: datetime

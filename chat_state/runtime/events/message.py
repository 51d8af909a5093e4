"""Messages: what people write."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from django.utils.translation import gettext

from chat_state.exceptions import InvalidValue, QueueFull
from chat_state.runtime.events.fields import check_text, clean, identifier
from chat_state.runtime.events.payload import Accepted, Outcome, Payload, Reception, build
from chat_state.stores.arguments import Duration
from chat_state.stores.records import Snapshot

MESSAGE = "message"
"""The key of a message's ``details``."""
MAX_WAITING_ON_PAGE = 50
# The longest ``File.reference`` that an entry keeps. A longer one is the file's content, as format
# 3 stored it.
_MAX_REFERENCE = 2000
_REGENERATED = re.compile(r"(\S+) [0-9a-f]{40}")


@dataclass(frozen=True, kw_only=True)
class File:
    """A file that came with a message. ``thread.download`` gives its bytes."""

    name: str
    """The file's name as the sender gave it, so never use it as a path."""
    media_type: str = "application/octet-stream"
    size: int | None = None
    """In bytes, if the platform has said."""
    reference: str = field(default="", repr=False)
    """The reference by which the outlet downloads the file."""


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
    is_private: bool = False
    """Whether the conversation is its user's alone. Their export and erasure then cover it."""
    data: Any = None
    context: Any = None
    """JSON for ``thread.context``, such as the sender's organisation."""
    dedup_ttl: Duration | None = None
    """How long the platform may redeliver. The longer of this and the channel's holds."""
    earlier: tuple["Message", ...] = ()
    """The other messages of its burst, and those of a turn that it interrupted, oldest first."""
    files: tuple[File, ...] = ()
    quote: "Message | None" = None
    """The message that it replies to. It may be another person's, so no transcript keeps it."""
    replaces: tuple[str, ...] = ()
    """The ids of turns and of entries that leave the transcript when it starts. Tool calls stay."""

    def __post_init__(self) -> None:
        clean(self)
        earlier, files = self.earlier, self.files
        if not (isinstance(earlier, tuple) and _are_all(earlier, Message)):
            raise InvalidValue("Message.earlier must be a tuple of messages.")
        if not (isinstance(files, list | tuple) and _are_all(files, File)):
            raise InvalidValue("Message.files must be a tuple of File.")
        if not isinstance(self.quote, Message | None):
            raise InvalidValue("Message.quote must be a Message, or None.")
        vars(self).update(
            text=check_text(self.text),
            is_mention=bool(self.is_mention),
            is_private=bool(self.is_private),
            files=tuple(files),
            replaces=tuple([identifier(each, "An id in replaces") for each in self.replaces]),
        )


def _are_all(items: Sequence[object], kind: type) -> bool:
    return not items or all(isinstance(item, kind) for item in items)


class PageMessage(Message):
    """A message from a web page's visitor. Fewer of these may wait than ``max_pending``."""


def check_room_on_page(snapshot: Snapshot) -> None:
    """Raise ``QueueFull`` if a visitor may add nothing to this conversation's queue."""
    front = snapshot.front
    merged = front.message_count - 1 if front and front.status != "running" else 0
    if snapshot.head.waiting + merged >= MAX_WAITING_ON_PAGE:
        raise QueueFull(f"A web chat may have {MAX_WAITING_ON_PAGE} messages waiting.")


def files_in(data: object) -> list[File]:
    """Return the files in an entry's data, as ``MessagePayload.details`` wrote them.

    The data may also be a handler's own, of any shape, which gives no files.
    """
    match data:
        case {"message": {"id": str(), "files": list(stored)}}:
            return [build(File, file) for file in stored if _is_file(file)]
    return []


def _is_file(stored: object) -> bool:
    return isinstance(stored, dict) and all(
        isinstance(stored.get(k), str) for k in ("name", "media_type")
    )


def regenerated_id(id_: str, version: str) -> str:
    """The id under which a message is dispatched again. ``version`` is a digest."""
    return f"{id_} {version}"


def original_id(id_: str) -> str:
    """The id that its sender gave to a message, whether or not it has been regenerated."""
    return found[1] if (found := _REGENERATED.fullmatch(id_)) else id_


@dataclass(kw_only=True)
class MessagePayload(Payload):
    """A message as its turn keeps it. A mention always runs; any other needs a subscription."""

    kind, marker, event_class = "message", "event", Message
    is_message = can_be_cancelled = can_be_forced_out = True

    @classmethod
    def receive(cls, event: Message, at: Reception) -> Accepted | Outcome:
        if isinstance(event, PageMessage):
            check_room_on_page(at.snapshot)
        payload = cls(event=event, user_id=at.user_id)
        if at.snapshot.head.staff_ref:
            return Accepted(payload)
        is_routed = event.is_mention or at.snapshot.subscribed
        # An unfinished turn may be about to subscribe.
        if at.handlers.has(payload.handler_names) and (is_routed or at.snapshot.head.unfinished):
            return Accepted(payload, awaits_subscription=not is_routed)
        return Outcome.IGNORED

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        return cls(
            event=_read(stored["event"]), user_id=stored["user_id"], is_edited="is_edited" in stored
        )

    def fields(self) -> dict[str, Any]:
        edited = {"is_edited": True} if self.is_edited else {}
        return super().fields() | {"event": _fields(self.event)} | edited

    def with_edit(self, changes: dict[str, Any]) -> Self:
        return replace(self, event=replace(self.event, **changes), is_edited=True)

    @property
    def context(self) -> Any:
        return self.event.context

    @property
    def is_private(self) -> bool:
        return bool(self.event.is_private)

    @property
    def handler_names(self) -> tuple[str, ...]:
        has_mention = any(message.is_mention for message in (*self.event.earlier, self.event))
        return ("on_mention", "on_message") if has_mention else ("on_message",)

    @property
    def words(self) -> str:
        return str(self.event.text)

    @property
    def replaces(self) -> tuple[str, ...]:
        return tuple(self.event.replaces)

    def details(self) -> dict[str, Any] | None:
        if self.is_edited and not (self.event.text or self.event.files):
            return None
        files = [
            vars(file) | ({} if len(file.reference) <= _MAX_REFERENCE else {"reference": ""})
            for file in self.event.files
        ]
        return {MESSAGE: {"id": self.event.id, "files": files}}

    @property
    def has_files(self) -> bool:
        return bool(self.event.files)

    def describe(self) -> str:
        return self.event.text or gettext("(no text)")

    def with_earlier(self, earlier: Sequence[Payload]) -> Self:
        messages = (*(payload.event for payload in earlier), *self.event.earlier)
        return replace(self, event=replace(self.event, earlier=messages)) if earlier else self


def _fields(message: Message) -> dict[str, Any]:
    fields = dict(vars(message))
    if earlier := fields.pop("earlier"):
        fields["earlier"] = [*map(_fields, earlier)]
    if files := fields.pop("files"):
        fields["files"] = [*map(vars, files)]
    if quote := fields.pop("quote"):
        fields["quote"] = _fields(quote)
    return fields


def _read(stored: dict[str, Any]) -> Message:
    earlier = tuple(map(_read, stored.get("earlier", ())))
    files = [build(File, file) for file in stored.get("files", ())]
    quote = _read(stored["quote"]) if "quote" in stored else None
    return build(Message, stored | {"earlier": earlier, "files": files, "quote": quote})

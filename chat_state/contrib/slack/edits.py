"""Slack's ``message_changed`` and ``message_deleted``."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from chat_state import Channel, Message
from chat_state.contrib.platforms import PlatformEdit, parse
from chat_state.contrib.slack import deleted_threads, shapes
from chat_state.contrib.slack.duplicates import as_first_seen
from chat_state.contrib.slack.events import message

_NOBODY = "unknown"


class _Change(BaseModel):
    channel: str
    ts: float
    deleted_ts: str | None = None
    message: dict[str, Any] = {}
    previous_message: dict[str, Any] = {}


def apply_edit(channel: Channel[Any], body: Mapping[str, Any], bot_user_id: str | None) -> None:
    """Apply the payload to the channel, if it is an edit or a deletion of a person's message."""
    is_event = parse(shapes.Kind, body, "Slack").type == "event_callback"
    subtype = parse(shapes.Envelope, body, "Slack").event.subtype if is_event else None
    if subtype not in ("message_changed", "message_deleted"):
        return
    change = parse(_Change, body["event"], "Slack")

    def read(fields: dict[str, Any]) -> Message | None:
        event = {"user": _NOBODY} | fields | {"type": "message", "channel": change.channel}
        as_new = {**body, "event": event | {"edited": None}}
        found = message(as_new, bot_user_id=bot_user_id) if "ts" in fields else None
        return found and as_first_seen(channel, found, as_new)

    # A thread's first message leaves a tombstone, unless it has no replies: then the thread goes.
    if subtype == "message_deleted" or change.message.get("subtype") == "tombstone":
        ts = change.deleted_ts or change.message.get("ts")
        if deleted := read(({"ts": ts} if ts else {}) | change.previous_message):
            if subtype == "message_deleted" and ts == deleted.data["thread_ts"]:
                deleted_threads.note(channel, deleted.conversation)
                channel.cancel(deleted.conversation)
            PlatformEdit(deleted).apply(channel)
    elif after := read(change.message):
        # Slack also says this when it adds the preview of a link, or counts a reply.
        before = read(change.previous_message)
        if after.text != before.text if before else "edited" in change.message:
            PlatformEdit(after, change.ts).apply(channel)

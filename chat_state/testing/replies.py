"""Lets a test read a bot's replies, with no platform."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from chat_state import Channel, File, Outlet, Part
from chat_state.exceptions import InvalidValue
from chat_state.runtime.replies.content import MAX_LENGTH


@dataclass(frozen=True)
class CapturedReply:
    """One whole reply. Its ``text`` is as the handler gave it, and ``buttons`` are by choice."""

    conversation: str
    text: str
    buttons: dict[str, str]


@contextmanager
def capture_replies(
    channel: Channel[Any], *, files: Mapping[str, bytes] | None = None
) -> Iterator[list[CapturedReply]]:
    """Within the block, the channel's replies go into a list, and to no platform.

    ``files`` has, by name, the bytes that ``thread.download`` gives.
    """
    replies: list[CapturedReply] = []

    class Capturing(Outlet):
        limit, markup = MAX_LENGTH, "markdown"

        def post(self, part: Part) -> None:
            tokens = {button.choice: button.token for button in part.buttons}
            replies.append(CapturedReply(self.conversation, part.text, tokens))

        def download(self, file: File) -> list[bytes]:
            if not files or file.name not in files:
                raise InvalidValue(f"capture_replies has no {file.name!r} in its files=.")
            return [files[file.name]]

    outlets = channel.setup.outlets
    before, outlets.capture = outlets.capture, Capturing
    try:
        yield replies
    finally:
        outlets.capture = before

"""Replies through the Bot API."""

import re
from collections.abc import Mapping
from typing import Any

from chat_state import Thread
from chat_state.contrib._outlet import Outlet, Part
from chat_state.contrib._replies import Content, Names, Posting
from chat_state.contrib.telegram.address import Address
from chat_state.contrib.telegram.client import Client
from chat_state.exceptions import InvalidValue, ReplyRefused

_USERNAME = re.compile(r"(?<![A-Za-z0-9])@[A-Za-z0-9_]+")
# Telegram ignores the entities after these.
_MAX_ENTITIES = 100


def reply(
    thread: Thread, client: Client, text: Content, *, buttons: Names = None, labels: Names = None
) -> str:
    """Post a text, or stream its chunks, to the thread's conversation, and return the whole of it.

    It goes into the transcript, and no rerun posts it again. ``buttons`` is ``{choice: token}``.
    """
    return _reply(thread, client, buttons, labels).send(text)


async def areply(
    thread: Thread, client: Client, text: Content, *, buttons: Names = None, labels: Names = None
) -> str:
    """The async twin of ``reply``."""
    return await _reply(thread, client, buttons, labels).asend(text)


def _reply(thread: Thread, client: Client, tokens: Names, labels: Names) -> Posting:
    markup = buttons(tokens, labels) if tokens else None
    return Posting(thread, TelegramOutlet(client, thread.conversation), tokens, labels, markup)


def buttons(tokens: Mapping[str, str], labels: Names = None) -> dict[str, Any]:
    """The ``reply_markup`` for ``{choice: token}``. A button is labelled with its choice."""
    row = [
        {"text": str((labels or {}).get(choice, choice)), "callback_data": token}
        for choice, token in tokens.items()
    ]
    return {"inline_keyboard": [row[start : start + 4] for start in range(0, len(row), 4)]}


class TelegramOutlet(Outlet):
    """A message takes 4,096 UTF-16 units. A chat takes one a second, and a group 20 a minute."""

    limit, pause = 3900, 1.0

    def __init__(self, client: Client, conversation: str) -> None:
        if not isinstance(client, Client):
            raise InvalidValue(f"client must be a telegram.Client, not {type(client).__name__}.")
        self._client, self._address = client, Address.of(conversation)
        if self._address.chat_id < 0:
            self.pause *= 3

    def width(self, text: str) -> int:
        return len(text.encode("utf-16-le")) // 2

    def post(self, part: Part, mark: str) -> Any:
        fields = self._address._asdict() | self._fields(part)
        return self._client.call("sendMessage", **fields)["message_id"]

    def edit(self, id_: Any, part: Part) -> None:
        chat, _, _, business = self._address
        where = {"chat_id": chat, "message_id": id_, "business_connection_id": business}
        try:
            self._client.call("editMessageText", **where, **self._fields(part))
        except ReplyRefused as refusal:
            if "message is not modified" not in str(refusal):
                raise

    def delete(self, id_: Any) -> None:
        if business := self._address.business_connection_id:
            self._client.call(
                "deleteBusinessMessages", business_connection_id=business, message_ids=[id_]
            )
        else:
            self._client.call("deleteMessage", chat_id=self._address.chat_id, message_id=id_)

    def _fields(self, part: Part) -> dict[str, Any]:
        text = f"{part.text.rstrip()}\n\n{part.outcome}" if part.outcome else part.text
        # Telegram pings for an @name in plain text too, but not for one that is set as code.
        spans = [found.span() for found in _USERNAME.finditer(text)]
        if rest := spans[_MAX_ENTITIES - 1 :]:
            spans[_MAX_ENTITIES - 1 :] = [(rest[0][0], rest[-1][1])]
        entities = [
            {
                "type": "code",
                "offset": self.width(text[:start]),
                "length": self.width(text[start:end]),
            }
            for start, end in spans
        ]
        return {
            "text": text,
            "entities": entities or None,
            "reply_markup": part.buttons,
            # A preview would have Telegram fetch any address that a model was talked into writing.
            "link_preview_options": {"is_disabled": True},
        }

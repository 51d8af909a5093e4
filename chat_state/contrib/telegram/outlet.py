"""Sends replies to one conversation, through the Bot API."""

from collections.abc import Iterator
from typing import Any

from chat_state import Channel, File, Outlet, Part
from chat_state.contrib.platforms import CallKind
from chat_state.contrib.telegram import entities, moves
from chat_state.contrib.telegram.address import Address, bot_of
from chat_state.contrib.telegram.client import ChatMoved, Client
from chat_state.exceptions import InvalidValue, ReplyRefused

_CALLS_A_SECOND = 30


class TelegramOutlet(Outlet):
    """Posts, edits and deletes the replies in one Telegram conversation.

    Telegram allows 4,096 UTF-16 units in a message, a message a second in a chat, and 20 a minute
    in a group. A message's id is its number, or its chat and number if the group has become a
    supergroup.
    """

    limit, pause, markup = 3900, 1.0, "spans"

    def __init__(self, client: Client, channel: Channel[Any], conversation: str) -> None:
        if not isinstance(client, Client):
            raise InvalidValue(f"client must be a telegram.Client, not {type(client).__name__}.")
        super().__init__(channel, conversation)
        self._client, self._address = client, Address.of(conversation)
        self._bot = bot_of(conversation)

    def fits(self, part: Part) -> bool:
        return entities.units(part.text) <= self.limit and entities.has_few_entities(part)

    def rate_limits(self, call: CallKind) -> dict[str, float]:
        chat, bot = self._address.chat_id, f"telegram:{self._bot}"
        own = f"{bot}:{chat}:preview" if call == "preview" else f"{bot}:{chat}"
        return {own: self.pause * (3 if chat < 0 else 1), bot: self.pause / _CALLS_A_SECOND}

    def post(self, part: Part) -> Any:
        chat, sent = self._in_chat("sendMessage", **self._fields(part))
        return sent["message_id"] if chat == self._address.chat_id else [chat, sent["message_id"]]

    def edit(self, id_: Any, part: Part) -> None:
        business = {"business_connection_id": self._address.business_connection_id}
        try:
            self._client.call(
                "editMessageText", **self._where(id_), **business, **self._fields(part)
            )
        except ReplyRefused as refusal:
            if "message is not modified" not in str(refusal):
                raise

    def delete(self, id_: Any) -> None:
        if business := self._address.business_connection_id:
            self._client.call(
                "deleteBusinessMessages", business_connection_id=business, message_ids=[id_]
            )
        else:
            self._client.call("deleteMessage", **self._where(id_))

    def show_working(self, tool: str) -> bool:
        """Show the typing indicator.

        It can name no tool, and a channel's direct messages have none.
        """
        if tool or self._address.direct_messages_topic_id:
            return False
        return bool(self._in_chat("sendChatAction", action="typing"))

    def preview(self, part: Part) -> None:
        self._in_chat("sendMessageDraft", draft_id=1, **entities.fields_of(part))

    def has(self, method: str) -> bool:
        is_private = self._address.chat_id > 0 and not self._address.business_connection_id
        return is_private if method == "preview" else super().has(method)

    def download(self, file: File) -> Iterator[bytes]:
        return self._client.download(file.reference)

    def _in_chat(self, method: str, **fields: Any) -> tuple[int, Any]:
        """Call a method in the chat, following a move to a supergroup.

        Return the id of the chat that took the call, and the call's result.
        """
        first, fields = self._address.chat_id, self._address._asdict() | fields
        chat = moves.present_chat(self.channel, self._bot, first)
        try:
            return chat, self._client.call(method, **fields | {"chat_id": chat})
        except ChatMoved as moved:
            chat = moved.chat_id
        moves.note(self.channel, self._bot, first, chat)
        return chat, self._client.call(method, **fields | {"chat_id": chat})

    def _where(self, id_: Any) -> dict[str, int]:
        chat, number = id_ if isinstance(id_, list) else (self._address.chat_id, id_)
        return {"chat_id": chat, "message_id": number}

    def _fields(self, part: Part) -> dict[str, Any]:
        return entities.fields_of(part) | {
            "reply_markup": entities.keyboard(part.buttons) if part.buttons else None,
            # A preview would have Telegram fetch any address that a model was talked into writing.
            "link_preview_options": {"is_disabled": True},
        }

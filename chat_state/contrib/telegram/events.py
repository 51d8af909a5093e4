from collections.abc import Mapping
from typing import Any

from chat_state import Click, Message
from chat_state.contrib._shared import REDELIVERY_WINDOW, parse
from chat_state.contrib.telegram import shapes

# A message with none of these and no text is a service message, such as a join or a pin.
_ATTACHMENTS = (
    *("animation", "audio", "document", "photo", "sticker", "video", "video_note", "voice"),
    *("contact", "dice", "location", "poll", "venue"),
)


def message(update: Mapping[str, Any], *, bot_username: str) -> Message | None:
    """An update as a ``Message``, or None if it is no new message from a person."""
    post, bot = parse(shapes.Update, update, "Telegram").message, _name(bot_username)
    # An anonymous admin writes as the chat, with a stand-in bot in "from".
    author = (post.sender_chat or post.sender) if post else None
    if post is None or author is None or (isinstance(author, shapes.User) and author.is_bot):
        return None
    attachments = {k: v for k, v in (post.model_extra or {}).items() if k in _ATTACHMENTS}
    text = post.text or post.caption or ""
    if not text and not attachments:
        return None
    conversation, data = _conversation(bot, post)
    return Message(
        id=str(post.message_id),
        conversation=conversation,
        text=text,
        actor=str(author.id),
        platform="telegram",
        is_mention=post.chat.type == "private" or _replies_to(bot, post) or _names(bot, post, text),
        data=data | {"attachments": attachments},
        dedup_ttl=REDELIVERY_WINDOW,
    )


def click(update: Mapping[str, Any], *, bot_username: str) -> Click | None:
    """An update as a ``Click``, or None if it is no button on a message in a chat."""
    query = parse(shapes.Update, update, "Telegram").callback_query
    if query is None or query.message is None or not query.data:
        return None
    conversation, data = _conversation(_name(bot_username), query.message)
    return Click(
        id=f"click:{query.id}",
        conversation=conversation,
        token=query.data,
        actor=str(query.sender.id),
        platform="telegram",
        data=data | {"callback_query_id": query.id},
        dedup_ttl=REDELIVERY_WINDOW,
    )


def buttons(tokens: Mapping[str, str], labels: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The ``reply_markup`` for ``{choice: token}``. A button is labelled with its choice."""
    row = [
        {"text": (labels or {}).get(choice, choice), "callback_data": token}
        for choice, token in tokens.items()
    ]
    return {"inline_keyboard": [row[start : start + 4] for start in range(0, len(row), 4)]}


def _name(username: str | None) -> str:
    return (username or "").strip().removeprefix("@").lower()


def _conversation(bot: str, post: shapes.Post) -> tuple[str, dict[str, Any]]:
    """The bot is in the key because a private chat has the same id for every bot."""
    # A plain reply in a supergroup has a message_thread_id too, and is no topic.
    topic = post.message_thread_id if post.is_topic_message else None
    key = f"telegram:{bot}:{post.chat.id}" + (f":{topic}" if topic else "")
    return key, {"chat_id": post.chat.id, "message_thread_id": topic, "message_id": post.message_id}


def _replies_to(bot: str, post: shapes.Post) -> bool:
    """Every message of a topic is a reply to the topic's first, which the bot may have made."""
    replied = post.reply_to_message
    if replied is None or replied.sender is None or replied.forum_topic_created:
        return False
    return _name(replied.sender.username) == bot


def _names(bot: str, post: shapes.Post, text: str) -> bool:
    units = text.encode("utf-16-le", "surrogatepass")  # Telegram counts in UTF-16.
    for entity in post.entities or post.caption_entities:
        span = units[2 * entity.offset : 2 * (entity.offset + entity.length)]
        _, at, name = span.decode("utf-16-le", "replace").lower().partition("@")
        if entity.type == "text_mention" and entity.user:
            name = _name(entity.user.username)
        if entity.type in ("mention", "text_mention", "bot_command") and name == bot:
            return True
        if entity.type == "bot_command" and entity.offset == 0 and not at:
            return True
    return False

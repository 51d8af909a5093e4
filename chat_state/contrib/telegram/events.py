"""The Bot API's updates as events."""

from collections.abc import Mapping
from mimetypes import guess_extension
from typing import Any

from chat_state import Click, File, Message
from chat_state.contrib.platforms import (
    REDELIVERY_WINDOW,
    PlatformEdit,
    is_token,
    parse,
    redact,
    without,
)
from chat_state.contrib.telegram import contents, shapes
from chat_state.contrib.telegram.address import Address, bot_name
from chat_state.exceptions import InvalidValue

# Telegram sends these only to the bot that they are meant for.
_FOR_THE_BOT = (
    "web_app_data",
    "successful_payment",
    "refunded_payment",
    "users_shared",
    "chat_shared",
)
# A message with none of these and no text is a service message, such as a join or a pin.
_ATTACHMENTS = (
    *("animation", "audio", "document", "live_photo", "paid_media", "photo", "sticker", "story"),
    *("video", "video_note", "voice", "rich_message", "checklist", "checklist_tasks_added"),
    *("contact", "dice", "game", "giveaway", "giveaway_winners", "invoice", "location", "poll"),
    *("poll_option_added", "venue", *_FOR_THE_BOT),
)
_CONTEXT = (
    *("entities", "caption_entities", "media_group_id", "sender_chat", "via_bot", "forward_origin"),
    *(
        "reply_to_message",
        "external_reply",
        "quote",
        "reply_to_story",
        "reply_to_checklist_task_id",
    ),
    *("reply_to_poll_option_id", "suggested_post_info"),
)
UNKNOWN_ID = "unknown"
"""The id of a quoted message that has none in this chat."""
_SECRETS = ("passport_data", "reply_markup")
# The attachments that are files, each with its type unless it names another.
_MEDIA_TYPES = {
    "photo": "image/jpeg",
    "sticker": "image/webp",
    "voice": "audio/ogg",
    "audio": "audio/mpeg",
    "document": File.media_type,
} | dict.fromkeys(("animation", "video", "video_note"), "video/mp4")


def message(update: Mapping[str, Any], *, bot_username: str) -> Message | None:
    """An update as a ``Message``, or None if it is no new message from a person."""
    parsed, bot = parse(shapes.Update, update, "Telegram"), bot_name(bot_username)
    if (post := parsed.message or parsed.business_message) is None or not _is_by_a_person(post):
        return None
    fields = update["message" if parsed.message else "business_message"]
    attachments, context = (
        without(_SECRETS, {name: fields[name] for name in names if name in fields})
        for names in (_ATTACHMENTS, _CONTEXT)
    )
    text = post.text or post.caption or ""
    if not text and not attachments:
        return None
    address = _address(post)
    is_direct = post.chat.type == "private" or post.direct_messages_topic is not None
    is_for_bot = is_direct or not attachments.keys().isdisjoint(_FOR_THE_BOT)
    replied = _replied_to(post)
    author = (replied.sender_business_bot or replied.sender) if replied else None
    is_to_bot = bool(author and bot_name(author.username) == bot)
    return Message(
        # A video that Telegram is still processing has no id yet.
        id=str(post.message_id or f"update:{parsed.update_id}"),
        conversation=address.key(bot),
        text=contents.text_of(post, attachments),
        actor=_actor(post),
        platform="telegram",
        is_mention=is_for_bot or is_to_bot or _mentions_bot(bot, post, text),
        is_private=is_direct,
        data=address._asdict()
        | {"message_id": post.message_id, "attachments": attachments}
        | context,
        files=_files(attachments),
        # The bot's own words are in its history already.
        quote=_quote(post, None if is_to_bot else replied, context, address.key(bot)),
        dedup_ttl=REDELIVERY_WINDOW,
    )


def click(update: Mapping[str, Any], *, bot_username: str) -> Click | None:
    """An update as a ``Click``, or None if it is no button of ours on a message in a chat."""
    query = parse(shapes.Update, update, "Telegram").callback_query
    if query is None or (post := query.message) is None or not is_token(query.data):
        return None
    address = _address(post)
    return Click(
        id=f"click:{query.id}",
        conversation=address.key(bot_name(bot_username)),
        token=query.data,
        actor=str(query.sender.id),
        platform="telegram",
        data=address._asdict() | {"message_id": post.message_id, "callback_query_id": query.id},
        dedup_ttl=REDELIVERY_WINDOW,
        # Of a message that the bot can no longer read, Telegram tells only the chat.
        is_partial=post.date == 0
        or (post.chat.is_direct_messages and not post.direct_messages_topic),
    )


def edits(update: Mapping[str, Any], *, bot_username: str) -> list[PlatformEdit]:
    """Return the edits and deletions in an update.

    Telegram tells a bot of edits anywhere, and of deletions only in business chats.
    """
    for kind in ("message", "business_message"):
        if isinstance(post := update.get(f"edited_{kind}"), dict):
            as_new = {"update_id": update["update_id"], kind: post}
            edited = message(as_new, bot_username=bot_username)
            return (
                [PlatformEdit(edited, parse(shapes.Edited, post, "Telegram").edit_date)]
                if edited
                else []
            )
    if gone := parse(shapes.Update, update, "Telegram").deleted_business_messages:
        key = Address(gone.chat.id, None, None, gone.business_connection_id).key(
            bot_name(bot_username)
        )
        return [
            PlatformEdit(Message(id=str(id_), conversation=key, platform="telegram"))
            for id_ in gone.message_ids
        ]
    return []


def move(update: Mapping[str, Any]) -> tuple[int, int] | None:
    """The old and the new chat id, if the update says that a group has become a supergroup."""
    post = parse(shapes.Update, update, "Telegram").message
    if post is None or not (post.migrate_from_chat_id or post.migrate_to_chat_id):
        return None
    return post.migrate_from_chat_id or post.chat.id, post.migrate_to_chat_id or post.chat.id


def _quote(
    post: shapes.Post, replied: shapes.Replied | None, context: Mapping[str, Any], key: str
) -> Message | None:
    """Return what a post replies to: the words that its author picked out, or else all of them."""
    whole = replied and (replied.text or replied.caption)
    text = post.quote.text if post.quote else whole
    fields = context["reply_to_message"] if replied else context.get("external_reply")
    fields = fields if isinstance(fields, dict) else {}
    if not ((files := _files(fields)) or text):
        return None
    return Message(
        # The id of an external reply is one of another chat.
        id=str((replied and fields.get("message_id")) or UNKNOWN_ID),
        conversation=key,
        text=redact(text or ""),
        actor=_actor(replied) if replied else None,
        platform="telegram",
        files=files,
    )


def _files(attachments: Mapping[str, Any]) -> tuple[File, ...]:
    """Return the attachments that are files.

    A photo comes in several sizes, the largest last. An animation is also a document.
    """
    files: dict[str, File] = {}
    for kind in (kind for kind in _MEDIA_TYPES if attachments.get(kind)):
        given = attachments[kind]
        try:
            file = parse(shapes.File, given[-1] if isinstance(given, list) else given, "Telegram")
        except InvalidValue:
            continue  # The message is still answered, and its data has the attachment.
        media_type = file.mime_type or _MEDIA_TYPES[kind]
        if kind == "sticker" and (file.is_animated or file.is_video):
            media_type = "video/webm" if file.is_video else "application/x-tgsticker"
        files[file.file_id] = File(
            name=file.file_name or kind + (guess_extension(media_type) or ""),
            media_type=media_type,
            size=file.file_size,
            reference=file.file_id,
        )
    return tuple(files.values())


def _is_by_a_person(post: shapes.Post) -> bool:
    """Whether a post is a person's message for the bot to answer.

    It is not if the bot's own side wrote it, or if a reply would make it public.
    """
    if post.is_automatic_forward or post.ephemeral_message_id is not None:
        return False
    if post.sender_chat:  # Its "from" is a stand-in bot.
        return not post.chat.is_direct_messages
    if post.sender is None or post.sender.is_bot:
        return False
    return not post.business_connection_id or post.sender.id == post.chat.id


def _actor(post: shapes.Post | shapes.Replied) -> str | None:
    """Return the id of a post's author, or None for a channel.

    An anonymous admin acts as the group. Nobody can be known to have written as a channel.
    """
    author = post.sender_chat or post.sender
    is_channel = isinstance(author, shapes.Chat) and author.type == "channel"
    return None if author is None or is_channel else str(author.id)


def _address(post: shapes.Post) -> Address:
    # A plain reply in a supergroup has a message_thread_id too, and is no topic.
    topic = post.message_thread_id if post.is_topic_message else None
    direct = post.direct_messages_topic.topic_id if post.direct_messages_topic else None
    return Address(post.chat.id, None if direct else topic, direct, post.business_connection_id)


def _replied_to(post: shapes.Post) -> shapes.Replied | None:
    """Return the message that a post replies to, or None.

    Telegram also calls every message of a topic a reply to the topic's first. That does not count.
    """
    replied = post.reply_to_message
    return None if replied is None or replied.forum_topic_created else replied


def _mentions_bot(bot: str, post: shapes.Post, text: str) -> bool:
    units = text.encode("utf-16-le", "surrogatepass")  # Telegram counts in UTF-16.
    for entity in post.entities or post.caption_entities:
        span = units[2 * entity.offset : 2 * (entity.offset + entity.length)]
        _, at, name = span.decode("utf-16-le", "replace").lower().partition("@")
        if entity.type == "text_mention" and entity.user:
            name = bot_name(entity.user.username)
        if entity.type in ("mention", "text_mention", "bot_command") and name == bot:
            return True
        if entity.type == "bot_command" and entity.offset == 0 and not at:
            return True
    return False

"""The fields of the Bot API's updates that we read."""

from typing import Any

from pydantic import BaseModel, Field


class User(BaseModel):
    id: int
    is_bot: bool = False
    username: str | None = None


class Chat(BaseModel):
    id: int
    type: str
    is_direct_messages: bool = False


class DirectTopic(BaseModel):
    """One person's direct messages to a channel. All such topics are in one chat."""

    topic_id: int


class Entity(BaseModel):
    """A marked span of a text, such as a mention or a command."""

    type: str
    offset: int
    length: int
    user: User | None = None
    url: str | None = None


class Replied(BaseModel):
    sender: User | None = Field(None, alias="from")
    sender_chat: Chat | None = None
    sender_business_bot: User | None = None
    forum_topic_created: Any = None
    text: str | None = None
    caption: str | None = None


class Quote(BaseModel):
    """The part of the earlier message that a reply has picked out."""

    text: str = ""


class File(BaseModel):
    file_id: str
    file_name: str | None = None
    file_size: int | None = None
    mime_type: str | None = None
    is_animated: bool = False
    is_video: bool = False


class Post(BaseModel):
    message_id: int
    date: int | None = None
    chat: Chat
    sender: User | None = Field(None, alias="from")
    sender_chat: Chat | None = None
    message_thread_id: int | None = None
    is_topic_message: bool = False
    direct_messages_topic: DirectTopic | None = None
    business_connection_id: str | None = None
    is_automatic_forward: bool = False
    ephemeral_message_id: int | None = None
    migrate_to_chat_id: int | None = None
    migrate_from_chat_id: int | None = None
    reply_to_message: Replied | None = None
    quote: Quote | None = None
    text: str | None = None
    entities: list[Entity] = []
    caption: str | None = None
    caption_entities: list[Entity] = []


class CallbackQuery(BaseModel):
    id: str
    sender: User = Field(alias="from")
    message: Post | None = None
    data: str = ""


class Edited(BaseModel):
    edit_date: int = 0


class Deleted(BaseModel):
    business_connection_id: str
    chat: Chat
    message_ids: list[int]


class Update(BaseModel):
    update_id: int
    message: Post | None = None
    business_message: Post | None = None
    callback_query: CallbackQuery | None = None
    deleted_business_messages: Deleted | None = None

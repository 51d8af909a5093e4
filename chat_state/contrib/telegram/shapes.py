"""The fields of the Bot API's updates that we read."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class User(BaseModel):
    """A person or a bot."""

    id: int
    is_bot: bool = False
    username: str | None = None


class Chat(BaseModel):
    """A private chat, a group or a channel."""

    id: int
    type: str


class Entity(BaseModel):
    """A marked span of a text, such as a mention or a command."""

    type: str
    offset: int
    length: int
    user: User | None = None


class Replied(BaseModel):
    """The message that another one answers."""

    sender: User | None = Field(None, alias="from")
    forum_topic_created: Any = None


class Post(BaseModel):
    """A message. Its attachments are among the extra fields."""

    model_config = ConfigDict(extra="allow")

    message_id: int
    chat: Chat
    sender: User | None = Field(None, alias="from")
    sender_chat: Chat | None = None
    message_thread_id: int | None = None
    is_topic_message: bool = False
    reply_to_message: Replied | None = None
    text: str | None = None
    entities: list[Entity] = []
    caption: str | None = None
    caption_entities: list[Entity] = []


class CallbackQuery(BaseModel):
    """A click on an inline button."""

    id: str
    sender: User = Field(alias="from")
    message: Post | None = None
    data: str | None = None


class Update(BaseModel):
    """The body of a webhook."""

    update_id: int
    message: Post | None = None
    callback_query: CallbackQuery | None = None

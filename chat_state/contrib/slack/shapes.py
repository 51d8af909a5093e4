"""The fields of Slack's payloads that we read. All others, secrets among them, are left behind."""

from typing import Any

from pydantic import BaseModel


class Authorization(BaseModel):
    team_id: str | None = None
    enterprise_id: str | None = None
    user_id: str | None = None
    is_bot: bool = False
    is_enterprise_install: bool = False


class Kind(BaseModel):
    """Any payload. A slash command's has no type."""

    type: str = ""


class EventKind(Kind):
    """Enough of an event to tell whether a person has just written it."""

    subtype: str | None = None
    bot_id: str | None = None
    edited: Any = None


class Envelope(BaseModel):
    event: EventKind


class File(BaseModel):
    id: str | None = None
    name: str | None = None
    title: str | None = None
    mimetype: str | None = None
    size: int | None = None
    url_private: str | None = None
    url_private_download: str | None = None


class Post(Kind):
    """A ``message`` or ``app_mention`` event."""

    channel: str
    user: str
    ts: str
    thread_ts: str | None = None
    text: str | None = None
    client_msg_id: str | None = None
    files: list[dict[str, Any]] = []
    attachments: list[dict[str, Any]] = []
    blocks: list[dict[str, Any]] = []


class MessageEnvelope(BaseModel):
    api_app_id: str = ""
    team_id: str | None = None
    authorizations: list[Authorization] = []
    is_ext_shared_channel: bool = False
    event: Post


class Identified(BaseModel):
    """A team, user or channel, of which only the id matters."""

    id: str


class Element(BaseModel):
    type: str = "button"
    action_id: str = ""
    value: str | None = None
    action_ts: str


class Position(BaseModel):
    ts: str | None = None
    message_ts: str | None = None
    is_ephemeral: bool = False
    thread_ts: str | None = None


class BlockActions(BaseModel):
    api_app_id: str = ""
    team: Identified | None = None
    enterprise: Identified | None = None
    is_enterprise_install: bool = False
    user: Identified
    channel: Identified | None = None
    container: Position = Position()
    message: Position = Position()
    actions: list[Element]

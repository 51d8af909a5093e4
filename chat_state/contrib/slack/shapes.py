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
    type: str


class EventKind(Kind):
    subtype: str | None = None
    bot_id: str | None = None
    edited: Any = None


class Envelope(BaseModel):
    event: EventKind


class File(BaseModel):
    id: str
    name: str | None = None
    mimetype: str | None = None
    size: int | None = None
    url_private: str | None = None
    url_private_download: str | None = None


class Post(Kind):
    channel: str
    user: str
    ts: str
    thread_ts: str | None = None
    text: str | None = None
    files: list[File] = []


class MessageEnvelope(BaseModel):
    api_app_id: str = ""
    team_id: str | None = None
    authorizations: list[Authorization] = []
    event: Post


class Identified(BaseModel):
    id: str


class Element(BaseModel):
    type: str = "button"
    value: str | None = None
    action_ts: str


class Position(BaseModel):
    ts: str | None = None
    message_ts: str | None = None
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

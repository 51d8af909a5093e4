"""The routes under ``chats``, which all clients share: the list, titles, deletion and feedback."""

from django.http import HttpResponseBase, JsonResponse
from django.utils.translation import gettext as _
from pydantic import BaseModel, Field, StrictInt

from chat_state.contrib.pages import Refused, Visit, chats_of, name_of
from chat_state.exceptions import InvalidValue

MAX_COMMENT = 5000
_NAME = "chat"


class _Title(BaseModel):
    title: str


class _Feedback(BaseModel):
    id: str
    score: StrictInt | None
    comment: str | None = Field(None, max_length=MAX_COMMENT)


def chats(visit: Visit) -> HttpResponseBase:
    query = visit.request.GET
    found, following = chats_of(visit, query.get("search", ""), query.get("before", ""))
    listed = [
        {"id": name_of(chat), "title": chat.title, "updated_at": chat.updated_at.isoformat()}
        for chat in found
    ]
    return JsonResponse({"chats": listed, "next": following})


def title(visit: Visit, name: str) -> HttpResponseBase:
    if (text := visit.chat(name).rename(visit.body(_Title, _NAME).title)) is None:
        raise _no_such_chat()
    return JsonResponse({"title": text})


def delete(visit: Visit, name: str) -> HttpResponseBase:
    chat = visit.chat(name)
    if not any(chat.channel.erase_conversation(chat.key).values()):
        raise _no_such_chat()
    return JsonResponse({"deleted": True})


def feedback(visit: Visit, name: str) -> HttpResponseBase:
    given = visit.body(_Feedback, _NAME)
    if given.score not in (1, -1, None):
        raise InvalidValue("A score is 1 or -1, or null to take the feedback back.")
    visit.chat(name).give_feedback(given.id, given.score, (given.score and given.comment) or "")
    return JsonResponse({"score": given.score})


def _no_such_chat() -> Refused:
    return Refused(404, _("You have no such chat."))

"""The routes under ``chats``, which all clients share: the list, titles, deletion and feedback."""

import re

from django.http import HttpResponseBase, JsonResponse
from django.utils.translation import gettext as _
from pydantic import BaseModel, Field, StrictInt

from chat_state.contrib.web import identity, privacy
from chat_state.contrib.web.refusals import Refused
from chat_state.contrib.web.site import Visit
from chat_state.exceptions import InvalidValue
from chat_state.runtime.chats import Chat, Cursor, Listing
from chat_state.runtime.effects.chats import check_title

PAGE_SIZE = 50
MAX_COMMENT = 5000
_NAME = "chat"
_CURSOR = re.compile(r"(\d{1,12}\.\d{1,20})-([0-9a-f]{40})", re.ASCII)


class _Title(BaseModel):
    title: str


class _Feedback(BaseModel):
    id: str
    score: StrictInt | None
    comment: str | None = Field(None, max_length=MAX_COMMENT)


def page(visit: Visit, search: str, before: str) -> tuple[list[Chat], str | None]:
    """The actor's chats, and what to give as ``before`` for the next page, if there is one."""
    channel = visit.options.channel
    group = channel.scope.conversation(identity.conversation(visit.actor, "any")).web_ref
    listing = Listing(channel.setup, search, privacy.is_shown_whole)
    found = listing.page("web", group, _cursor(before), PAGE_SIZE + 1)
    has_more = len(found) > PAGE_SIZE
    return found[:PAGE_SIZE], "{!r}-{}".format(*found[PAGE_SIZE - 1].cursor) if has_more else None


def name_of(chat: Chat) -> str:
    """Return the id by which the client knows a chat."""
    return chat.conversation.split(":", 2)[-1]


def chats(visit: Visit) -> HttpResponseBase:
    query = visit.request.GET
    found, following = page(visit, query.get("search", ""), query.get("before", ""))
    listed = [
        {"id": name_of(chat), "title": chat.title, "updated_at": chat.updated_at.isoformat()}
        for chat in found
    ]
    return JsonResponse({"chats": listed, "next": following})


def title(visit: Visit, name: str) -> HttpResponseBase:
    chat, text = visit.chat(name), check_title(visit.body(_Title, _NAME).title)
    if not chat.channel.setup.storage.chats.rename(chat.where, text):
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


def _cursor(before: str) -> Cursor | None:
    if not before:
        return None
    if not (found := _CURSOR.fullmatch(before)):
        raise InvalidValue("before must be the value of next from the page before.")
    return float(found[1]), found[2]

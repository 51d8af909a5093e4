"""An actor's chats, a page at a time."""

import re

from chat_state.contrib.pages import privacy
from chat_state.contrib.pages.site import Visit
from chat_state.exceptions import InvalidValue
from chat_state.runtime.chats import Chat, Cursor, Listing
from chat_state.runtime.events.fields import identifier

PAGE_SIZE = 50
_CURSOR = re.compile(r"(\d{1,12}\.\d{1,20})-([0-9a-f]{40})", re.ASCII)


def chats_of(visit: Visit, search: str, before: str) -> tuple[list[Chat], str | None]:
    """The actor's chats, and what to give as ``before`` for the next page, if there is one."""
    channel = visit.options.channel
    group = channel.scope.web_ref(identifier(visit.actor, "The actor"))
    listing = Listing(channel.setup, search, privacy.is_shown_whole)
    found = listing.page("web", group, _cursor(before), PAGE_SIZE + 1)
    has_more = len(found) > PAGE_SIZE
    return found[:PAGE_SIZE], "{!r}-{}".format(*found[PAGE_SIZE - 1].cursor) if has_more else None


def name_of(chat: Chat) -> str:
    """Return the id by which the client knows a chat."""
    return chat.conversation.split(":", 2)[-1]


def _cursor(before: str) -> Cursor | None:
    if not before:
        return None
    if not (found := _CURSOR.fullmatch(before)):
        raise InvalidValue("before must be the value of next from the page before.")
    return float(found[1]), found[2]

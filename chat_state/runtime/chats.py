"""``channel.chats``: the conversations that have a transcript, the latest first."""

import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice

from wcwidth import grapheme_boundary_before

from chat_state.exceptions import InvalidValue
from chat_state.runtime.events.fields import check_text, identifier
from chat_state.runtime.setup import Setup
from chat_state.stores.arguments import check_count
from chat_state.stores.backend import PAGE
from chat_state.stores.chat.transcripts import is_live
from chat_state.stores.codec import readable
from chat_state.stores.records import Entry, EntryQuery, StoredChat

SPOKEN_ROLES = ("user", "assistant", "operator")
"""The roles of the entries that people read in a chat."""
_TITLE_LENGTH = 80
# How many entries to search for a title. A chat of notices alone has no user's message, however far
# it is read.
_MOST_READ_FOR_TITLE = 20
_MAX_SEARCH = 200

Cursor = tuple[float, str]
"""A chat's position in the list: its exact time, and its id to break ties."""


@dataclass(frozen=True)
class Chat:
    """A conversation that has a transcript."""

    conversation: str
    title: str
    """The title from ``set_title``, or else the start of the chat's first message."""
    user_id: str | None
    """The first user who has an entry in it."""
    tenant: str | None
    created_at: datetime
    updated_at: datetime
    """When its latest entry was added."""
    assignee: str | None
    """Who has taken it over."""
    staff_since: datetime | None
    """When it came into the inbox, if it is there."""
    staff_reason: str
    """The reason that was passed to ``ask_for_staff``."""
    cursor: Cursor = field(repr=False, compare=False)
    """For our own use: where the next page starts."""


def page(
    setup: Setup, user_id: object, search: str, needs_staff: bool | None, limit: int, before: object
) -> list[Chat]:
    setup.check_keeps_transcripts()
    user_ref = "" if user_id is None else setup.scope.user_ref(identifier(user_id, "user_id"))
    index, group = ("user", user_ref) if user_ref else ("latest", setup.scope.id)
    listing, cursor = Listing(setup, search, needs_staff=needs_staff), _cursor(before)
    if needs_staff and not user_ref:
        return listing.page_of_inbox(cursor, check_count(limit, "limit"))
    return listing.page(index, group, cursor, check_count(limit, "limit"))


class Listing:
    """Builds a page of chats. With a search, it reads their entries until the page is full."""

    def __init__(
        self,
        setup: Setup,
        search: str,
        is_searched: Callable[[Entry], bool] = lambda entry: True,
        *,
        needs_staff: bool | None = None,
    ) -> None:
        if len(search := check_text(search)) > _MAX_SEARCH:
            raise InvalidValue(f"A search has at most {_MAX_SEARCH} characters.")
        self._setup, self._words, self._is_searched = setup, _folded(search).split(), is_searched
        self._needs_staff = needs_staff

    def page(self, index: str, group: str, before: Cursor | None, limit: int) -> list[Chat]:
        setup, size = self._setup, PAGE if self._words else min(limit, PAGE)
        now, retention = setup.store.now(), setup.rules.retention
        found = (
            self.listed(chat, oldest if is_live(oldest, now, retention) else None)
            for chat, oldest in setup.storage.chats.latest_first(index, group, before, size)
        )
        return [*islice(filter(None, found), limit)]

    def page_of_inbox(self, before: Cursor | None, limit: int) -> list[Chat]:
        """Return a page of the chats in the inbox, latest first.

        The inbox's index is in another order. The inbox is short, so all of it is read and sorted.
        """
        by_cursor = {
            (c.updated_at, c.id): c
            for c in self._setup.storage.chats.in_inbox(self._setup.scope.id)
        }
        cursors = sorted((each for each in by_cursor if not before or each < before), reverse=True)
        return [*islice(filter(None, (self.listed(by_cursor[each]) for each in cursors)), limit)]

    def listed(self, chat: StoredChat, oldest: Entry | None = None) -> Chat | None:
        """Return the chat as it is listed, or None if it does not match the filters.

        A chat outside the inbox whose entries have all expired gives None too.
        """
        if self._needs_staff not in (None, is_in_inbox := chat.staff_since is not None):
            return None
        first = [oldest] if oldest and _gives_title(oldest) else self._first_entries(chat)
        if not (first or is_in_inbox):
            return None
        said = next((entry.text for entry in first if _gives_title(entry)), "")
        title = readable(chat.title) or _start_of(readable(said))
        return public(chat, title) if self._has_all_words(chat, title) else None

    def _first_entries(self, chat: StoredChat) -> list[Entry]:
        return [*islice(self._entries(chat, _MOST_READ_FOR_TITLE), _MOST_READ_FOR_TITLE)]

    def _has_all_words(self, chat: StoredChat, title: str) -> bool:
        missing = _not_in(title, self._words)
        for entry in self._entries(chat, PAGE) if missing else ():
            left = _not_in(readable(entry.text), missing) if entry.role in SPOKEN_ROLES else missing
            if left != missing and self._is_searched(entry):
                missing = left
            if not missing:
                break
        return not missing

    def _entries(self, chat: StoredChat, page_size: int) -> Iterator[Entry]:
        setup = self._setup
        query = EntryQuery(setup.scope, None, chat.where, setup.rules.retention, newest_first=False)
        return setup.storage.transcripts.find(query, page_size)


def public(chat: StoredChat, title: str) -> Chat:
    created, updated = (datetime.fromtimestamp(t, UTC) for t in (chat.created_at, chat.updated_at))
    return Chat(
        conversation=chat.key,
        title=title,
        user_id=chat.user_id or None,
        tenant=chat.tenant or None,
        created_at=created,
        updated_at=updated,
        assignee=chat.assignee or None,
        staff_since=datetime.fromtimestamp(chat.staff_since, UTC) if chat.staff_since else None,
        staff_reason=readable(chat.staff_reason),
        cursor=(chat.updated_at, chat.id),
    )


def _cursor(before: object) -> Cursor | None:
    if isinstance(before, datetime):
        # A datetime is the stored time rounded to a microsecond. No id sorts before "".
        return before.timestamp() - 0.5e-6, ""
    if not isinstance(before, Chat | None):
        raise InvalidValue("before must be the last Chat of the page before, or a datetime.")
    return before.cursor if before else None


def _gives_title(entry: Entry) -> bool:
    return entry.role == "user" and bool(entry.text.strip())


def _start_of(text: str) -> str:
    line = " ".join(text.split(maxsplit=_TITLE_LENGTH))[: _TITLE_LENGTH + 1]
    is_cut = len(line) > _TITLE_LENGTH
    return line[: grapheme_boundary_before(line, len(line))].rstrip() if is_cut else line


def _not_in(text: str, words: list[str]) -> list[str]:
    folded = _folded(text) if words else ""
    return [word for word in words if word not in folded]


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()

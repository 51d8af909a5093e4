"""Transcript entries, in the order of their user and in that of their conversation."""

import math
from collections.abc import Iterator, Sequence

from chat_state.stores.arguments import MAX_COUNT
from chat_state.stores.backend import (
    ID,
    PAGE,
    Add,
    Backend,
    Delete,
    FromNow,
    Get,
    Has,
    Patch,
    Query,
    Range,
    Write,
)
from chat_state.stores.chat.chats import listing
from chat_state.stores.chat.fences import write_fenced
from chat_state.stores.chat.upkeep import delete_all, delete_older
from chat_state.stores.ids import nonce
from chat_state.stores.kinds import ENTRY, TURN
from chat_state.stores.records import Conversation, Entry, EntryQuery, Fence, Scope
from chat_state.stores.schema import Where

_RATED_PAGE = 60


class TranscriptStorage:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def append(
        self,
        fence: Fence | None,
        entry: Entry,
        ttl: float | None,
        cap: int | None,
        needs: str = "",
        tenant: str = "",
    ) -> bool:
        """Add an entry, as ``adding`` describes.

        False if the entry whose id is ``needs`` is gone.
        """
        guards = [Has(ENTRY, needs)] if needs else ()
        return write_fenced(self._backend, fence, adding(entry, ttl, cap, tenant), after=guards)

    def get(self, conversation: Conversation, ids: Sequence[str]) -> list[Entry]:
        """The entries with these ids that are in this conversation, in any order."""
        return [e for e in self._backend.get(ENTRY, ids) if e.conversation.id == conversation.id]

    def find(self, query: EntryQuery, page_size: int = PAGE) -> Iterator[Entry]:
        """The live entries that a query asks for. The first read is of ``page_size``."""
        groups = (query.conversation and query.conversation.id, query.user_ref)
        index = "speaker" if all(groups) else "user" if query.user_ref else "conversation"
        group, size = tuple(filter(None, groups)), max(1, min(page_size, PAGE))
        page = Range(ENTRY[index], group, ENTRY.fields, size, descending=query.newest_first)
        if last := query.after:
            page = page._replace(after=(getattr(last, ENTRY[index].order), last.id))
        own_start = [Get(TURN, (query.turn_id,), ("first_started_at",))] if query.turn_id else []
        while True:
            queries: list[Query] = [page, *own_start]
            now, [rows, *turn] = self._backend.read(queries)
            oldest = now - (query.max_age or math.inf)
            newest = (turn and turn[0] and turn[0][0][0]) or math.inf
            for entry in map(ENTRY.load, rows):
                if entry.created_at <= oldest and query.newest_first:
                    return
                is_seen = entry.created_at <= newest or entry.turn_id == query.turn_id
                if is_seen and is_live(entry, now, query.max_age):
                    # On Redis, 0.1.0 kept only the digest of an entry's user.
                    yield entry if entry.user_id else entry._replace(user_id=query.user_id or "")
            if len(rows) < page.limit:
                return
            page = page._replace(after=rows[-1][-2:], limit=min(page.limit * 2, PAGE))

    def of_message(self, message_ref: str, max_age: float | None) -> list[Entry]:
        """The live entries of one message and of its regenerations, newest first."""
        query = Range(ENTRY["message"], (message_ref,), ENTRY.fields, MAX_COUNT)
        now, [rows] = self._backend.read([query])
        live = (entry for entry in map(ENTRY.load, rows) if is_live(entry, now, max_age))
        return sorted(live, key=lambda entry: -entry.number)

    def rated(
        self, scope: Scope, score: int | None, max_age: float | None, after: Entry | None
    ) -> Iterator[Entry]:
        """The live entries with this score, or with any. Those that were rated last come first."""
        where: Where = (("score", "=", score),) if score else ()
        query = Range(ENTRY["feedback"], (scope.id,), ENTRY.fields, _RATED_PAGE, where=where)
        query = query._replace(descending=True, stop=after.rated_at if after else None)
        now = self._backend.read([]).clock
        found = (ENTRY.load(row) for page in self._backend.pages(query) for row in page)
        return (entry for entry in found if entry != after and is_live(entry, now, max_age))

    def with_summaries(self, conversation: Conversation) -> Iterator[Entry]:
        return self._backend.records(ENTRY["summaries"], conversation.id)

    def update(self, fence: Fence | None, entry: Entry, **fields: object) -> bool:
        """Set an entry's fields.

        When setting ``data``: False if the entry is gone, or has lost or gained a summary since.
        """
        as_read = Has(ENTRY, entry.id, (("summary_in", "=", entry.summary_in),))
        patch = Patch(ENTRY, (entry.id,), ENTRY.to_stored(entry.id, {**fields}))
        return write_fenced(self._backend, fence, [patch], after=[as_read] * ("data" in fields))

    def remove(self, fence: Fence | None, *entries: Entry) -> None:
        write_fenced(self._backend, fence, [Delete(ENTRY, [entry.id for entry in entries])])

    def delete(self, user_ref: str) -> int:
        """Delete all of a user's entries, also those that are added meanwhile, and count them."""
        return sum(iter(lambda: delete_all(self._backend, [ENTRY["user"]], user_ref)[ENTRY], 0))

    def sweep_older(
        self, scope: Scope, max_age: float, batch_size: int, dry_run: bool
    ) -> Iterator[int]:
        """Delete the entries that are older than ``max_age``."""
        old = Range(ENTRY["channel"], (scope.id,), ID, batch_size, stop=FromNow(-max_age))
        return delete_older(self._backend, old, dry_run)


def adding(entry: Entry, ttl: float | None, cap: int | None, tenant: str) -> list[Write]:
    """The writes that add an entry, list its chat, and delete all but the user's newest ``cap``."""
    row, times = ENTRY.row(entry, id=nonce(24)), {"created_at": 0.0, "expires_at": ttl}
    return [Add(ENTRY, row, times, cap), listing(entry, tenant)]


def is_live(entry: Entry, now: float, max_age: float | None) -> bool:
    return (entry.expires_at or math.inf) > now and (entry.created_at > now - (max_age or math.inf))

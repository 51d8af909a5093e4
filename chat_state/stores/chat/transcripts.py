"""Transcript entries, in the order of their user and in that of their conversation."""

import math
from collections.abc import Iterator

from chat_state.stores.backend import (
    ID,
    PAGE,
    Add,
    Backend,
    Delete,
    FromNow,
    Get,
    Patch,
    Query,
    Range,
)
from chat_state.stores.chat.fences import write_fenced
from chat_state.stores.chat.upkeep import delete_all, delete_range
from chat_state.stores.ids import nonce
from chat_state.stores.kinds import ENTRY, TURN
from chat_state.stores.records import Conversation, Entry, EntryQuery, Fence, Scope

_REWRITTEN = ("role", "text", "data", "summary_in")


class TranscriptStorage:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def append(self, fence: Fence | None, entry: Entry, ttl: float | None, cap: int | None) -> None:
        """Add an entry, and delete all but the user's newest ``cap``."""
        id_, times = nonce(24), {"created_at": 0.0, "expires_at": ttl}
        write_fenced(self._backend, fence, [Add(ENTRY, ENTRY.row(entry, id=id_), times, cap)])

    def find(self, query: EntryQuery, page_size: int = PAGE) -> Iterator[Entry]:
        """The live entries that a query asks for. The first read is of ``page_size``."""
        groups = (query.conversation and query.conversation.id, query.user_ref)
        index = "speaker" if all(groups) else "user" if query.user_ref else "conversation"
        group, size = tuple(filter(None, groups)), max(1, min(page_size, PAGE))
        page = Range(ENTRY[index], group, ENTRY.fields, size, descending=query.newest_first)
        own_start = [Get(TURN, (query.turn_id,), ("first_started_at",))] if query.turn_id else []
        while True:
            queries: list[Query] = [page, *own_start]
            now, [rows, *turn] = self._backend.read(queries)
            oldest = now - (query.max_age or math.inf)
            newest = (turn and turn[0] and turn[0][0][0]) or math.inf
            for entry in map(ENTRY.load, rows):
                if entry.created_at <= oldest and query.newest_first:
                    return
                is_live = entry.created_at > oldest and (entry.expires_at or math.inf) > now
                if is_live and (entry.created_at <= newest or entry.turn_id == query.turn_id):
                    # On Redis, 0.1.0 kept only the digest of an entry's user.
                    yield entry if entry.user_id else entry._replace(user_id=query.user_id or "")
            if len(rows) < page.limit:
                return
            page = page._replace(after=rows[-1][-2:], limit=min(page.limit * 2, PAGE))

    def of_message(self, message_ref: str) -> list[Entry]:
        """The entries of one message and of its regenerations, newest first."""
        found = self._backend.records(ENTRY["message"], message_ref)
        return sorted(found, key=lambda entry: -entry.number)

    def with_summaries(self, conversation: Conversation) -> Iterator[Entry]:
        return self._backend.records(ENTRY["summaries"], conversation.id)

    def replace(self, fence: Fence | None, entry: Entry) -> None:
        """Rewrite an entry where it is, if it is still there. Its times stay."""
        fields = ENTRY.to_stored(entry.id, {name: getattr(entry, name) for name in _REWRITTEN})
        write_fenced(self._backend, fence, [Patch(ENTRY, (entry.id,), fields)])

    def remove(self, fence: Fence | None, entry: Entry) -> None:
        write_fenced(self._backend, fence, [Delete(ENTRY, (entry.id,))])

    def delete(self, user_ref: str) -> int:
        """Delete all of a user's entries, and count them."""
        return delete_all(self._backend, [ENTRY["user"]], user_ref)[ENTRY]

    def sweep_older(
        self, scope: Scope, max_age: float, batch_size: int, dry_run: bool
    ) -> Iterator[int]:
        """Delete the entries that are older than ``max_age``."""
        old = Range(ENTRY["channel"], (scope.id,), ID, batch_size, stop=FromNow(-max_age))
        if not dry_run:
            return delete_range(self._backend, old)
        # A dry run has counted, and left, those that have expired by themselves.
        now, pages = (
            self._backend.read([]).clock,
            self._backend.pages(old._replace(fields=("expires_at",))),
        )
        return (sum((row[0] or math.inf) > now for row in page) for page in pages)

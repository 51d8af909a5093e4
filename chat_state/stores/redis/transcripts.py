from collections.abc import Iterator
from typing import Any

from chat_state.stores import damage
from chat_state.stores.codec import decode, dump
from chat_state.stores.packing import pack, unpack
from chat_state.stores.records import Conversation, Entry, EntryQuery, Fence, Scope
from chat_state.stores.redis.client import OnClient, named, records
from chat_state.stores.storage import TranscriptStorage

# The query or the entry's header has these, and Redis keeps every byte in memory.
_KEPT_BESIDE = ("conversation", "user_ref", "created_at", "position", "turn_id")
_FORMAT_1 = ("key", "role", "platform", "text")


def _json(entry: Entry) -> str:
    return dump(pack(entry, without=_KEPT_BESIDE) | {"key": entry.conversation.key})


def _entry(query: EntryQuery, user_ref: str, row: list[Any]) -> Entry:
    conversation_id, turn_id, created_at, position, *stored = row
    fields = stored[0] if len(stored) == 1 else dict(zip(_FORMAT_1, stored, strict=True))
    conversation = (conversation_id, *query.scope, fields.pop("key"))
    user_id = fields.setdefault("user_id", query.user_id)  # Format 1 did not keep it.
    beside = (
        conversation,
        user_ref or query.scope.user_ref(user_id),
        created_at,
        position,
        turn_id,
    )
    return unpack(Entry, fields, **dict(zip(_KEPT_BESIDE, beside, strict=True)))


class Transcripts(OnClient, TranscriptStorage):
    """A hash of entries for each user, and a sorted set that orders them."""

    def append(self, fence: Fence | None, entry: Entry, ttl: float | None, cap: int | None) -> None:
        where = (*named(entry.conversation), entry.user_ref)
        body = entry.turn_id + _json(entry)
        self._client.run_fenced("entry_append", fence, *where, body, ttl, cap)

    def page(self, query: EntryQuery, past: int | None, limit: int) -> list[Entry]:
        user_ref, asked = query.user_ref, limit
        while True:
            rows, entries = self._rows(query, user_ref, past, asked), []
            for row in filter(None, rows):
                with damage.passing_over("A transcript entry"):
                    entries.append(_entry(query, user_ref, row))
            # A short page says that there are no more, so damaged entries must be made up for.
            if len(entries) >= limit or len(rows) < asked:
                return entries[:limit]
            asked *= 2

    def _rows(self, query: EntryQuery, user_ref: str, past: int | None, limit: int) -> list[Any]:
        edge = ":" if query.newest_first else ""
        found = self._client.run(
            "entry_page",
            user_ref,
            query.conversation.id if query.conversation else "*",
            edge if past is None else f"{past:016d}",
            edge,
            limit,
            query.max_age,
            query.turn_id,
        )
        return records(found)

    def replace(self, fence: Fence | None, entry: Entry) -> None:
        self._replace(fence, entry, _json(entry))

    def remove(self, fence: Fence | None, entry: Entry) -> None:
        self._replace(fence, entry, None)

    def _replace(self, fence: Fence | None, entry: Entry, json: str | None) -> None:
        where = (entry.user_ref, f"{entry.position:016d}", entry.step_id)
        self._client.run_fenced("entry_replace", fence, *where, json)

    def delete(self, user_ref: str) -> int:
        return sum(self._client.run_until_done("entry_delete", user_ref))

    def conversations(self, scope: Scope) -> Iterator[str]:
        return (decode(key) for _, key in self._client.listed("HSCAN", f"with-entries:{scope.id}"))

    def erase_conversation(self, conversation: Conversation) -> int:
        return sum(
            self._client.run_until_done("entry_erase_in", conversation.id, conversation.scope)
        )

    def sweep_older(
        self, scope: Scope, max_age: float, batch_size: int, dry_run: bool
    ) -> Iterator[int]:
        index, cutoff = f"entry-ages:{scope.id}", self._client.now() - max_age
        if not dry_run:
            yield from self._client.run_until_done("entry_sweep", index, cutoff, batch=batch_size)
            return
        old = self._client.send("ZCOUNT", self._prefix + index, "-inf", cutoff)
        for start in range(0, old, batch_size):
            yield self._client.run(
                "entry_count_live", index, start, min(start + batch_size, old) - 1
            )

    def sweep(self, batch_size: int, dry_run: bool) -> Iterator[int]:
        """Remove the expired entries."""
        index, now = "expiring-entries", self._client.now()
        if dry_run:
            yield self._client.send("ZCOUNT", self._prefix + index, "-inf", now)
        else:
            yield from self._client.run_until_done("entry_sweep", index, now, batch=batch_size)

from collections.abc import Iterator

from chat_state.stores.codec import decode, dump
from chat_state.stores.packing import unpack_page
from chat_state.stores.records import Entry, EntryQuery, Fence, Scope
from chat_state.stores.redis.client import OnClient
from chat_state.stores.storage import TranscriptStorage


class Transcripts(OnClient, TranscriptStorage):
    def append(self, fence: Fence | None, entry: Entry, ttl: float | None, cap: int | None) -> None:
        conversation = entry.conversation
        fields = dump([conversation.key, entry.role, entry.platform, entry.text])[1:-1]
        where = (entry.user_ref, conversation.scope, conversation.id)
        self._client.run_fenced("entry_append", fence, *where, fields, ttl, cap)

    def page(self, query: EntryQuery, past: int | None, limit: int) -> list[Entry]:
        edge = ":" if query.newest_first else ""
        found = self._client.run(
            "entry_page",
            query.scope.user_ref(query.user_id),
            query.conversation.id if query.conversation else "*",
            edge if past is None else f"{past:016d}",
            edge,
            limit,
            query.max_age,
        )
        return unpack_page(query, decode(found))

    def delete(self, user_ref: str) -> int:
        return sum(self._client.run_until_done("entry_delete", user_ref))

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
        index, now = "expiring-entries", self._client.now()
        if dry_run:
            yield self._client.send("ZCOUNT", self._prefix + index, "-inf", now)
        else:
            yield from self._client.run_until_done("entry_sweep", index, now, batch=batch_size)

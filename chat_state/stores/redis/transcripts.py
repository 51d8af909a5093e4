import re
from collections.abc import Iterator
from contextlib import suppress
from operator import itemgetter

from chat_state.stores import damage
from chat_state.stores.codec import decode, dump
from chat_state.stores.packing import pack
from chat_state.stores.records import Conversation, Entry, EntryQuery, Fence, Scope
from chat_state.stores.redis.client import OnClient, named
from chat_state.stores.storage import TranscriptStorage

# The query or the entry's header has these, and Redis keeps every byte in memory.
_KEPT_BESIDE = ("conversation", "user_ref", "created_at", "position", "turn_id")
_BY_NAME, _DEFAULTS = itemgetter(*Entry._fields), Entry._field_defaults
Row = tuple[str, str, str, str, str]
"""An entry's place, conversation, time, turn and JSON."""
_ROW = re.compile(r"([0-9]+)\n(?:.{40} (.{40}) ([^ \n]+) [^ \n]* ([0-9a-f]*))?(.*)")


def _json(entry: Entry) -> str:
    return dump(pack(entry, without=_KEPT_BESIDE) | {"key": entry.conversation.key})


def _entries(query: EntryQuery, rows: list[Row]) -> list[Entry]:
    """All at once, which is quicker. One that is damaged spoils them all."""
    bodies = decode(f"[{','.join([row[4] for row in rows])}]")
    own_ref, wanted, entries = query.user_ref, query.conversation, []
    for (place, conversation_id, created_at, turn_id, _), fields in zip(rows, bodies, strict=True):
        key = fields.pop("key")
        if wanted and wanted.id != conversation_id:
            raise LookupError("The index names another conversation's entry.")
        fields["conversation"] = wanted or Conversation(conversation_id, *query.scope, key)
        fields["user_ref"] = own_ref or query.scope.user_ref(fields["user_id"])
        fields["user_id"] = query.user_id or fields["user_id"]
        fields["created_at"], fields["position"] = float(created_at), int(place)
        fields["turn_id"] = turn_id
        entries.append(Entry._make(_BY_NAME({**_DEFAULTS, **fields})))
    return entries


def _readable(query: EntryQuery, rows: list[Row]) -> list[Entry]:
    with suppress(*damage.ERRORS):
        return _entries(query, rows)
    entries = []
    for row in rows:
        with damage.passing_over("A transcript entry"):
            entries += _entries(query, [row])
    return entries


class Transcripts(OnClient, TranscriptStorage):
    """A hash of entries for each user, and a sorted set that orders them."""

    def append(self, fence: Fence | None, entry: Entry, ttl: float | None, cap: int | None) -> None:
        where, body = (*named(entry.conversation), entry.user_ref), entry.turn_id + _json(entry)
        self._client.run_fenced("entry_append", fence, *where, body, ttl, cap)

    def page(self, query: EntryQuery, past: int | None, limit: int) -> list[Entry]:
        asked = limit
        while True:
            entries = _readable(query, rows := self._rows(query, past, asked))
            # A short page says that there are no more, so damaged entries must be made up for.
            if len(entries) >= limit or len(rows) < asked:
                return entries[:limit]
            asked *= 2

    def _rows(self, query: EntryQuery, past: int | None, limit: int) -> list[Row]:
        edge = ":" if query.newest_first else ""
        found = self._client.run(
            "entry_page",
            query.user_ref,
            query.conversation.id if query.conversation else "*",
            edge if past is None else f"{past:016d}",
            edge,
            limit,
            query.max_age,
            query.turn_id,
        )
        return _ROW.findall(found.decode(errors="surrogateescape"))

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
        index, now = "expiring-entries", self._client.now()
        if dry_run:
            yield self._client.send("ZCOUNT", self._prefix + index, "-inf", now)
        else:
            yield from self._client.run_until_done("entry_sweep", index, now, batch=batch_size)

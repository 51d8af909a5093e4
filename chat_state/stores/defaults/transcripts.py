import math
from collections.abc import Callable, Iterator
from itertools import islice

from chat_state.stores import damage
from chat_state.stores.defaults.fence import pass_fence
from chat_state.stores.defaults.index import Index, found_in, in_batches
from chat_state.stores.defaults.journal import Journaled, Name, Transaction
from chat_state.stores.ids import nonce
from chat_state.stores.packing import pack, unpack
from chat_state.stores.records import Conversation, Entry, EntryQuery, Fence, Scope, Turn
from chat_state.stores.storage import TranscriptStorage

_ALL = ("entries",)


def _indexes(entry: Entry) -> list[Name]:
    user, conversation = entry.user_ref, entry.conversation.id
    return [_ALL, (*_ALL, user), (*_ALL, user, conversation), (*_ALL, conversation)]


def _read(tx: Transaction, entry_id: str) -> tuple[Entry, bool]:
    """The entry, and whether it has expired. A damaged one has, and is in no other index."""
    with damage.passing_over(f"The transcript entry {entry_id}"):
        fields, expires_at = tx.get("entry", entry_id)
        return unpack(Entry, fields), expires_at is not None and expires_at <= tx.now
    return Entry(Conversation("", "", "", ""), "", "", "", "", ""), True


def _find(tx: Transaction, entry: Entry) -> str | None:
    _, entry_id = next(Index(tx, *_ALL, entry.user_ref).items(entry.position - 1), (0, None))
    return entry_id if entry_id and _read(tx, entry_id)[0].step_id == entry.step_id else None


def note_first_start(tx: Transaction, turn: Turn) -> None:
    """Never before the newest entry that it can read, whose writer's clock may be ahead of ours."""
    if tx.get("first start", turn.id) is None:
        indexes = (Index(tx, *_ALL, ref) for ref in (turn.user_ref, turn.conversation.id))
        newest = (id_ for index in indexes for _, id_ in islice(index.items(reverse=True), 1))
        times = [_read(tx, entry_id)[0].created_at for entry_id in newest]
        tx.put(("first start", turn.id), max([tx.now, *times]))


def _remove(tx: Transaction, entry_id: str, found_by: str = "") -> None:
    for name in {*_indexes(_read(tx, entry_id)[0]), (*_ALL, found_by)}:
        Index(tx, *name).remove(entry_id)
    tx.delete("entry", entry_id)


class Transcripts(Journaled, TranscriptStorage):
    def append(self, fence: Fence | None, entry: Entry, ttl: float | None, cap: int | None) -> None:
        entry_id = nonce() + nonce()
        with self._journal.transaction() as tx:
            pass_fence(tx, fence)
            fields = pack(entry._replace(created_at=tx.now))
            tx.put(("entry", entry_id), [fields, ttl and tx.now + ttl])
            for name in _indexes(entry):
                Index(tx, *name).add(entry_id)
            while cap and (own := Index(tx, *_ALL, entry.user_ref)).size > cap:
                _remove(tx, next(iter(own)), entry.user_ref)

    def page(self, query: EntryQuery, past: int | None, limit: int) -> list[Entry]:
        name = [
            *_ALL,
            *filter(None, (query.user_ref, query.conversation and query.conversation.id)),
        ]
        found: list[Entry] = []
        with self._journal.transaction() as tx:
            oldest = tx.now - (query.max_age or math.inf)
            newest = (query.turn_id and tx.get("first start", query.turn_id)) or math.inf
            for position, entry_id in Index(tx, *name).items(past, query.newest_first):
                entry, expired = _read(tx, entry_id)
                in_sight = entry.created_at <= newest or entry.turn_id == query.turn_id
                if in_sight and not expired and entry.created_at > oldest:
                    found.append(entry._replace(position=position))
                if len(found) == limit:
                    break
        return found

    def replace(self, fence: Fence | None, entry: Entry) -> None:
        with self._journal.transaction() as tx:
            pass_fence(tx, fence)
            if entry_id := _find(tx, entry):
                fields, expires_at = tx.get("entry", entry_id)
                rewritten = entry._replace(created_at=fields["created_at"], position=0)
                tx.put(("entry", entry_id), [pack(rewritten), expires_at])

    def remove(self, fence: Fence | None, entry: Entry) -> None:
        with self._journal.transaction() as tx:
            pass_fence(tx, fence)
            if entry_id := _find(tx, entry):
                _remove(tx, entry_id)

    def delete(self, user_ref: str) -> int:
        return self._delete(user_ref)

    def erase_conversation(self, conversation: Conversation) -> int:
        return self._delete(conversation.id)

    def _delete(self, ref: str) -> int:
        def visit(tx: Transaction, entry_id: str) -> bool:
            _remove(tx, entry_id, ref)
            return True

        return sum(in_batches(self._journal, (*_ALL, ref), 1000, visit))

    def conversations(self, scope: Scope) -> Iterator[str]:
        def key(tx: Transaction, entry_id: str) -> str | None:
            conversation = _read(tx, entry_id)[0].conversation
            return conversation.key if conversation.scope == scope.id else None

        return found_in(self._journal, _ALL, key)

    def sweep_older(
        self, scope: Scope, max_age: float, batch_size: int, dry_run: bool
    ) -> Iterator[int]:
        def too_old(entry: Entry, expired: bool, now: float) -> bool:
            ours = entry.conversation.scope == scope.id
            return ours and not expired and entry.created_at <= now - max_age

        return self._sweep(too_old, batch_size, dry_run)

    def sweep(self, batch_size: int, dry_run: bool) -> Iterator[int]:
        return self._sweep(lambda entry, expired, now: expired, batch_size, dry_run)

    def _sweep(
        self, is_due: Callable[[Entry, bool, float], bool], batch_size: int, dry_run: bool
    ) -> Iterator[int]:
        def visit(tx: Transaction, entry_id: str) -> bool:
            due = is_due(*_read(tx, entry_id), tx.now)
            if due and not dry_run:
                _remove(tx, entry_id)
            return due

        return in_batches(self._journal, _ALL, batch_size, visit)

from collections.abc import Iterator

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import QuerySet

from chat_state.models import TranscriptEntry, TranscriptHead
from chat_state.stores.arguments import MAX_SECONDS
from chat_state.stores.database import reads
from chat_state.stores.database.clock import Now, live
from chat_state.stores.database.database import Table, atomic
from chat_state.stores.database.fence import pass_fence
from chat_state.stores.database.queries import conversation_keys, delete, hold, insert, plain
from chat_state.stores.database.rows import ENTRY
from chat_state.stores.database.sweep import purge
from chat_state.stores.records import Conversation, Entry, EntryQuery, Fence, Scope
from chat_state.stores.storage import TranscriptStorage


def _row(using: str, entry: Entry) -> QuerySet[TranscriptEntry]:
    # Positions start again once a user's entries are all gone, so the step must match too.
    entries = TranscriptEntry.objects.using(using)
    return entries.filter(user_ref=entry.user_ref, position=entry.position, step_id=entry.step_id)


class Transcripts(Table, TranscriptStorage):
    """``TranscriptStorage`` on any of the databases. A user's head row numbers their entries."""

    @atomic
    def append(
        self, using: str, fence: Fence | None, entry: Entry, ttl: float | None, cap: int | None
    ) -> None:
        pass_fence(using, fence)
        head = TranscriptHead.objects.using(using).filter(id=entry.user_ref)
        if not hold(head):
            insert(using, TranscriptHead(id=entry.user_ref, prefix=self.prefix, expires_at=0))
        start, stop, lasts, now = plain(
            head.values_list("start", "stop", "expires_at", Now()).get()
        )
        expires_at = ttl and now + ttl
        fields = ENTRY.for_orm(entry)
        fields |= {"position": stop, "created_at": now, "expires_at": expires_at}
        insert(using, TranscriptEntry(prefix=self.prefix, **fields))
        if cap and stop + 1 - cap > start:
            start = stop + 1 - cap
            entries = TranscriptEntry.objects.using(using)
            delete(entries.filter(user_ref=entry.user_ref, position__lt=start))
        lasts = None if lasts is None or expires_at is None else max(lasts, expires_at)
        head.update(start=start, stop=stop + 1, expires_at=lasts)

    def page(self, query: EntryQuery, past: int | None, limit: int) -> list[Entry]:
        params = {
            "user_ref": query.user_ref,
            "ref": query.conversation and query.conversation.id,
            "turn_id": query.turn_id,
            "past": (2**62 if query.newest_first else -(2**62)) if past is None else past,
            "max_age": query.max_age or MAX_SECONDS,
            "limit": limit,
        }
        shape = map(bool, (query.user_ref, query.conversation, query.turn_id, query.newest_first))
        return list(map(ENTRY.from_sql, self.read(reads.entry_page(self.vendor, *shape), params)))

    @atomic
    def replace(self, using: str, fence: Fence | None, entry: Entry) -> None:
        pass_fence(using, fence)
        fields = ENTRY.for_orm(entry)
        del fields["created_at"]
        _row(using, entry).update(**fields)

    @atomic
    def remove(self, using: str, fence: Fence | None, entry: Entry) -> None:
        pass_fence(using, fence)
        delete(_row(using, entry))

    def delete(self, user_ref: str) -> int:
        def work(connection: BaseDatabaseWrapper) -> int:
            delete(TranscriptHead.objects.using(connection.alias).filter(id=user_ref))
            return delete(TranscriptEntry.objects.using(connection.alias).filter(user_ref=user_ref))

        return self.database.run(work, atomic=True, long=True)

    def conversations(self, scope: Scope) -> Iterator[str]:
        return conversation_keys(self.database, TranscriptEntry.objects.filter(scope=scope.id))

    def erase_conversation(self, conversation: Conversation) -> int:
        rows = TranscriptEntry.objects.filter(conversation_ref=conversation.id)
        return self.database.run(lambda c: delete(rows.using(c.alias)), long=True)

    def sweep_older(
        self, scope: Scope, max_age: float, batch_size: int, dry_run: bool
    ) -> Iterator[int]:
        cutoff = self.database.now() - max_age
        old = TranscriptEntry.objects.filter(live(), scope=scope.id, created_at__lte=cutoff)
        return purge(self.database, old, "created_at", batch_size, dry_run)

"""Turns, their heads and their steps."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any, TypeVar

from django.db import Error, InterfaceError, OperationalError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Count, Min, Q, QuerySet
from django.db.models.functions import Coalesce

from chat_state import models
from chat_state.fields import unescape
from chat_state.stores.arguments import MAX_COUNT
from chat_state.stores.database import reads
from chat_state.stores.database.clock import NOW_SQL, Now
from chat_state.stores.database.database import Database, Table, atomic, autocommit
from chat_state.stores.database.deadlines import deadline
from chat_state.stores.database.fence import pass_fence, pass_fence_without_lock
from chat_state.stores.database.leases import renew_unlocked
from chat_state.stores.database.queries import (
    before_reading_to_write,
    delete,
    hold,
    in_pages,
    insert,
)
from chat_state.stores.database.rows import HEAD, TURN, seconds
from chat_state.stores.database.side_connections import side_connections
from chat_state.stores.database.sweep import due_batches
from chat_state.stores.records import (
    AWAITS_SUBSCRIPTION,
    CHANGING_FIELDS,
    Census,
    Change,
    Conversation,
    Due,
    Fence,
    Head,
    Scope,
    Snapshot,
    Turn,
    TurnContents,
)
from chat_state.stores.turn_storage import TransactionLost, TurnStorage

T = TypeVar("T")

# Well under SQLite's limit on the parameters of one statement.
_IDS_AT_ONCE = 500


def to_snapshot(conversation: Conversation, facts: Sequence[Any], parts: list[Any]) -> Snapshot:
    """From ``snapshot_facts``, and the values of each of ``SNAPSHOT_PARTS`` or None."""
    clock, subscribed, event_finished = facts
    head, *records = (
        values and layout.from_sql(values)
        for (layout, _, _), values in zip(reads.SNAPSHOT_PARTS, parts, strict=False)
    )
    flags = bool(subscribed), bool(event_finished)
    return Snapshot(conversation, float(clock), monotonic(), head or Head(), *flags, *records)


def _rows(condition: Q) -> QuerySet[models.Turn, tuple[Any, ...]]:
    return models.Turn.objects.filter(condition).values_list(*TURN.columns)


class Turns(Table, TurnStorage):
    def __init__(self, database: Database, prefix: str) -> None:
        super().__init__(database, prefix)
        self.using = database.alias

    @autocommit
    def load(
        self, using: str, conversation: Conversation, turn_id: str = "", action_id: str = ""
    ) -> Snapshot:
        before_reading_to_write(connections[using], models.Conversation, conversation.id)
        ids = {"conversation_ref": conversation.id, "turn_id": turn_id, "action_id": action_id}
        row = iter(self.execute(connections[using], reads.snapshot(self.vendor), ids)[0][0])
        facts = list(islice(row, 3))
        parts = [list(islice(row, len(layout.columns))) for layout, _, _ in reads.SNAPSHOT_PARTS]
        return to_snapshot(conversation, facts, [part[0] and part for part in parts])

    @atomic
    def commit(self, using: str, snapshot: Snapshot, change: Change) -> bool:
        if not self._swap_head(using, snapshot, change.head):
            return False
        pass_fence(using, change.fence)
        for turn in change.added:
            started = Now() if turn.status == "running" else None
            own = {"payload": change.payloads[turn.id], "first_started_at": started}
            insert(using, models.Turn(prefix=self.prefix, **own, **TURN.for_orm(turn)))
        for turn in change.updated:
            fields = {name: getattr(turn, name) for name in TURN.fields if name != "id"}
            if turn.id in change.payloads:
                fields["payload"] = change.payloads[turn.id]
            if turn.status == "running":
                fields["first_started_at"] = Coalesce("first_started_at", Now())
            models.Turn.objects.using(using).filter(id=turn.id).update(**fields)
        for start in range(0, len(change.removed), _IDS_AT_ONCE):
            self._remove(using, [turn.id for turn in change.removed[start : start + _IDS_AT_ONCE]])
        for turn_id, until in change.finished_events.items():
            event = models.FinishedEvent(id=turn_id, prefix=self.prefix, expires_at=until)
            insert(using, event, replace=("expires_at",))
        for action in change.actions:
            decision = {name: getattr(action, name) for name in CHANGING_FIELDS}
            models.Action.objects.using(using).filter(id=action.id).update(**decision)
        return True

    def contended(self, conversation: Conversation, try_again: Callable[[], T]) -> T:
        def with_the_head_locked(connection: BaseDatabaseWrapper) -> T:
            hold(self._head(connection.alias, conversation))
            return try_again()

        return self.database.run_together(with_the_head_locked)

    @contextmanager
    def users_transaction(self, turn_id: str) -> Iterator[Callable[[Fence], None]]:
        using = self.database.alias
        connection = connections[using]
        is_outermost, driver = not connection.in_atomic_block, None
        try:
            with deadline(connection, self.database.timeout):
                connection.ensure_connection()
            driver = connection.connection
            with transaction.atomic(using):
                before_reading_to_write(connection, models.Turn, turn_id)
                yield partial(pass_fence_without_lock, using)
        except (OperationalError, InterfaceError) as error:
            is_lost = driver is None or _is_broken(connection, driver)
            if is_outermost and (is_lost or "database is locked" in str(error)):
                with suppress(Error):
                    connection.close()
                raise TransactionLost(f"The database {using!r} is unavailable: {error}") from error
            raise

    def renew_all(self, leases: Mapping[Fence, float]) -> dict[Fence, float]:
        count = self.database.run(lambda connection: renew_unlocked(connection.alias, leases))
        return dict(leases) if count == len(leases) else self.time_left(leases)

    def time_left(self, fences: Collection[Fence]) -> dict[Fence, float]:
        columns = f"id, owner, lease_until - {NOW_SQL[self.vendor]}"
        rows = self.read(*reads.by_id(self.vendor, columns, [fence.turn_id for fence in fences]))
        left = {(id_, owner): float(time) for id_, owner, time in rows if time and time > 0}
        return {f: left[f.turn_id, f.owner] for f in fences if (f.turn_id, f.owner) in left}

    @autocommit
    def remove_idle_head(self, using: str, conversation: Conversation) -> None:
        delete(self._head(using, conversation).filter(unfinished=0, due_at=None))

    def reconnect(self) -> None:
        side_connections.close_idle(self.using)

    @atomic
    def renew(self, using: str, fence: Fence, ttl: float) -> None:
        pass_fence(using, fence, ttl)

    def contents(self, turn_id: str) -> TurnContents | None:
        steps = dict(self.read(reads.CONTENTS, {"id": turn_id}))
        return TurnContents(steps.pop(turn_id), steps) if turn_id in steps else None

    def news(self, conversation_ids: Sequence[str], steps: Mapping[str, str]) -> dict[str, str]:
        return dict(self.read(*reads.news(self.vendor, conversation_ids, steps)))

    def find(self, turn_ids: Sequence[str]) -> list[Turn]:
        pages = (turn_ids[at : at + _IDS_AT_ONCE] for at in range(0, len(turn_ids), _IDS_AT_ONCE))
        rows = (
            row
            for ids in pages
            for row in self.read(*reads.by_id(self.vendor, reads.WHOLE_TURN, ids))
        )
        found = {turn.id: turn for turn in map(TURN.from_sql, rows)}
        return [found[turn_id] for turn_id in turn_ids if turn_id in found]

    def due_heads(
        self, scopes: Sequence[Scope], limit: int | None, within: float, without: Collection[str]
    ) -> list[Due]:
        statement = reads.due(self.vendor, len(scopes), len(without), limit or MAX_COUNT, within)
        params = [param for scope in scopes for param in (scope.id, *without)]
        rows = self.read(statement, params) if scopes else []
        return [
            Due(at, Conversation(id_, scope, unescape(channel), unescape(key)), tenant_ref)
            for at, id_, scope, channel, key, tenant_ref in sorted(rows)[:limit]
        ]

    def lines(self) -> Iterator[str]:
        line = ""
        while line := self.scalar(reads.NEXT_LINE, {"after": line}):
            yield line

    def in_line(self, line: str, limit: int, since: float = 0) -> list[Turn]:
        params = {"line": line, "since": since, "limit": limit}
        return [*map(TURN.from_sql, self.read(reads.IN_LINE, params))]

    def busy(self, scope: Scope) -> Iterator[Conversation]:
        heads = models.Conversation.objects.filter(unfinished__gt=0, scope=scope.id)
        for page in in_pages(self.database, heads.values_list("id", "scope", "channel", "key")):
            yield from map(Conversation._make, page)

    def unfinished(self, conversation: Conversation, limit: int | None = None) -> list[Turn]:
        params = {"ref": conversation.id, "limit": limit or MAX_COUNT}
        return [*map(TURN.from_sql, self.read(reads.QUEUE, params))]

    @autocommit
    def by_due_time(self, using: str, conversation: Conversation) -> list[Turn]:
        turns = _rows(Q(conversation_ref=conversation.id, due_at__isnull=False))
        return list(map(TURN.from_orm, turns.using(using).order_by("due_at", "id")))

    @autocommit
    def census(self, using: str, scope: Scope, now: float) -> Census:
        turns = models.Turn.objects.using(using).filter(scope=scope.id)
        waiting = turns.filter(status__in=["waiting", AWAITS_SUBSCRIPTION], position__isnull=False)
        count, first = waiting.aggregate(Count("pk"), Min("queued_at")).values()
        running, failed = turns.filter(status="running"), turns.filter(status="failed")
        dead = running.filter(lease_until__lte=now).values_list("conversation_ref", flat=True)
        live = running.filter(lease_until__gt=now).count()
        kept = failed.count() - failed.filter(expires_at__lte=now).count()
        return Census(count, seconds(first), live, kept, list(dead))

    def failed(self, scope: Scope) -> Iterator[Turn]:
        return self._all(Q(scope=scope.id, status="failed"))

    def of_user(self, user_ref: str) -> Iterator[Turn]:
        yield from self._all(Q(user_ref=user_ref))
        yield from self._all(Q(subject_ref=user_ref) & ~Q(user_ref=user_ref))

    def expired(self, batch_size: int) -> Iterator[list[Turn]]:
        due = models.Turn.objects.filter(prefix=self.prefix, expires_at__lte=self.database.now())
        for ids in due_batches(self.database, due, "expires_at", batch_size):
            yield self.find(ids)

    def _all(self, condition: Q) -> Iterator[Turn]:
        for page in in_pages(self.database, _rows(condition)):
            yield from map(TURN.from_orm, page)

    def _head(self, using: str, conversation: Conversation) -> QuerySet[models.Conversation]:
        return models.Conversation.objects.using(using).filter(id=conversation.id)

    def _swap_head(self, using: str, snapshot: Snapshot, head: Head) -> bool:
        id_, scope, channel, key = snapshot.conversation
        row = self._head(using, snapshot.conversation)
        if row.filter(version=snapshot.head.version).update(**HEAD.for_orm(head)):
            return True
        if snapshot.head.version or row.exists():
            return False
        names = {"prefix": self.prefix, "scope": scope, "channel": channel, "key": key}
        insert(using, models.Conversation(id=id_, **names, **HEAD.for_orm(head)))
        return True

    def _remove(self, using: str, ids: list[str]) -> None:
        turns = models.Turn.objects.using(using).filter(id__in=ids)
        hold(turns)  # Or a holder could add a step after the next line.
        delete(models.TurnStep.objects.using(using).filter(turn_id__in=ids))
        delete(turns)


def _is_broken(connection: BaseDatabaseWrapper, driver: Any) -> bool:
    """Django closes one on which it could not roll back. A sound one may have been lent on."""
    is_closed = getattr(driver, "closed", False) or not getattr(driver, "open", True)
    return bool(is_closed) or (connection.connection is driver and not connection.is_usable())

"""Turns, with their heads, leases, steps and chunks."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, takewhile
from time import monotonic
from typing import Any, TypeVar

from chat_state.fields import escape, unescape
from chat_state.stores.arguments import MAX_COUNT
from chat_state.stores.backend import (
    BATCH,
    ID,
    IS_LIVE,
    NOTHING,
    NOW,
    PAGE,
    Add,
    Backend,
    Count,
    Delete,
    FromNow,
    Get,
    Has,
    Lacks,
    Patch,
    Put,
    Query,
    Range,
    Write,
)
from chat_state.stores.changes import change
from chat_state.stores.chat.fences import IS_LEASED, add_step, holds_lease, is_applied, write_fenced
from chat_state.stores.chat.swap import CompareAndSwap, Decide
from chat_state.stores.kinds import (
    ACTION,
    CHUNK,
    ENTRY,
    FINISHED_EVENT,
    HEAD,
    OUTBOX_ITEM,
    STEP,
    SUBSCRIPTION,
    TURN,
)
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
    Step,
    Turn,
    TurnContents,
)
from chat_state.stores.schema import Where

T = TypeVar("T")

_DUE_FIELDS = ("due_at", "id", "key", "tenant_ref")
_STARTS = {"first_started_at": 0.0}
_NO_HEAD = Head()
_MOST_QUERIES = 100  # In one read. SQLite refuses 500.


class TurnStorage:
    """Turns change by compare-and-swap on their conversation's head."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.using = backend, backend.using

    # One conversation

    def load(
        self,
        conversation: Conversation,
        turn_id: str = "",
        action_id: str = "",
        *,
        durable: bool = False,
    ) -> Snapshot:
        """The conversation at one moment, with the turn and the action that have these ids.

        With ``durable``, no crash can undo that turn, or that action's decision.
        """
        queries = _snapshot_queries(conversation, turn_id, action_id, durable)
        clock, found = self._backend.read(queries, to_write=True)
        head, subscribed, finished, turn, front, soonest, *action = found
        return Snapshot(
            conversation,
            clock,
            monotonic(),
            HEAD.load_first(head) or _NO_HEAD,
            bool(subscribed),
            bool(finished),
            TURN.load_first(turn),
            TURN.load_first(front),
            TURN.load_first(soonest),
            ACTION.load_first(action[0]) if action else None,
        )

    def commit(self, snapshot: Snapshot, change: Change) -> bool:
        """Apply ``change`` if the head still has the version in ``snapshot``."""
        id_, seen = snapshot.conversation.id, snapshot.head.version
        guards = [Has(HEAD, id_, (("version", "=", seen),)) if seen else Lacks(HEAD, id_)]
        if change.outbox_item:
            guards.append(Has(OUTBOX_ITEM, change.outbox_item))
        return write_fenced(self._backend, change.fence, _writes(snapshot, change), before=guards)

    def transact(
        self, conversation: Conversation, decide: Decide[T], turn_id: str = "", action_id: str = ""
    ) -> T:
        """Load, decide and commit, and repeat until no rival has changed the head in between."""
        return CompareAndSwap(self, conversation, decide, turn_id, action_id).run()

    def contended(self, conversation: Conversation, try_again: Callable[[], T]) -> T:
        return self._backend.contended(Has(HEAD, conversation.id), try_again)

    def mark_changed(self, conversation: Conversation) -> None:
        """Give the head a new version, so that those who watch it read the conversation again."""
        self.transact(conversation, lambda snapshot: (None, change(snapshot)))

    def forget_head_if_idle(self, conversation: Conversation) -> None:
        """Delete an idle head, since it holds the conversation's key.

        A head with early edits stays, and expires in minutes.
        """
        is_idle: Where = (*HEAD.expires_if, ("early_edits", "=", ""))
        self._backend.apply(Delete(HEAD, (conversation.id,), is_idle))

    def unfinished(self, conversation: Conversation, limit: int | None = None) -> list[Turn]:
        """A conversation's queue, by position."""
        return self._first("queue", conversation.id, limit)

    def by_due_time(self, conversation: Conversation, limit: int | None = None) -> list[Turn]:
        """A conversation's turns that have a ``due_at``, which its timers do, in that order."""
        return self._first("due", conversation.id, limit)

    def all_in(self, conversation: Conversation) -> list[Turn]:
        return [*self._backend.records(TURN["conversation"], conversation.id)]

    # Leases

    def renew(self, fence: Fence, ttl: float) -> None:
        """Make the lease end ``ttl`` from now. The head stays as it is."""
        renewal = Patch(TURN, (fence.turn_id,), NOTHING, {"lease_until": ttl})
        write_fenced(self._backend, fence, [renewal])

    def add_step(self, fence: Fence | None) -> None:
        """Record the fence's step or chunk, with no other write."""
        write_fenced(self._backend, fence, [])

    def renew_all(self, leases: Mapping[Fence, float]) -> dict[Fence, float]:
        """Renew each lease for its length, in one round trip, and return what ``time_left`` would.

        A turn that someone has locked is not waited for, and its lease stays as it is.
        """
        by_length = defaultdict(list)
        for fence, length in leases.items():
            by_length[length].append(fence)
        count = sum(self._backend.apply(*(_renewal(*each) for each in by_length.items())))
        return dict(leases) if count == len(leases) else self.time_left(leases)

    def time_left(self, fences: Collection[Fence]) -> dict[Fence, float]:
        """The seconds for which each of these leases that is live will last."""
        ids = [fence.turn_id for fence in fences]
        query = Get(TURN, ids, ("id", "owner", "lease_until"), (IS_LEASED,))
        clock, [found] = self._backend.read([query])
        left = {(id_, unescape(owner)): until - clock for id_, owner, until, *_ in found}
        return {f: left[f.turn_id, f.owner] for f in fences if (f.turn_id, f.owner) in left}

    def reconnect(self) -> None:
        self._backend.reconnect()

    @contextmanager
    def users_transaction(self) -> Iterator[Callable[[Fence], object]]:
        """A transaction on ``using`` for a user's writes. Yields a function that adds a step."""
        with self._backend.users_transaction() as add:
            yield lambda fence: is_applied(add(holds_lease(fence), add_step(fence)), fence)

    # A turn's bulky parts

    def contents(self, turn_id: str) -> TurnContents | None:
        """A turn's payload and steps."""
        own = (turn_id,)
        queries = Get(TURN, own, ("payload",)), Range(STEP["parent"], own, STEP.fields, MAX_COUNT)
        turn, steps = self._backend.read(queries).found
        payload = turn and TURN.content_of(turn_id, "payload", turn[0][0])
        return TurnContents(payload or "", dict(map(STEP.load, steps))) if turn else None

    def payloads(self, turn_ids: Sequence[str]) -> dict[str, str]:
        """The payloads of those of these turns that exist, by id."""
        found = self._backend.find(Get(TURN, turn_ids, ("id", "payload")))
        return {id_: TURN.content_of(id_, "payload", stored) for id_, stored, *_ in found}

    def put_step(self, turn_id: str, step: Step) -> None:
        """Store a step from outside its turn, with no lease, if the turn still exists."""
        self._backend.write([Has(TURN, turn_id)], [self.step_write(turn_id, step)])

    @staticmethod
    def step_write(turn_id: str, step: Step) -> Put:
        """The write that stores or replaces a step of a turn that exists."""
        return Put(STEP, STEP.row(step, turn_id=turn_id))

    def first_start(self, turn_id: str) -> float:
        """When the turn's first attempt started. It sees the entries from before that."""
        found = self._backend.find(Get(TURN, (turn_id,), ("first_started_at",)))
        return float(found[0][0] or 0) if found else 0

    def has_step(self, step_id: str) -> bool:
        return bool(self._backend.find(Get(STEP, (step_id,))))

    def chunks(self, *turn_ids: str) -> dict[str, str]:
        """The chunks of all attempts of up to 100 turns, by id."""
        queries = [Range(CHUNK["parent"], (id_,), CHUNK.fields, MAX_COUNT) for id_ in turn_ids]
        found = self._backend.read(queries).found if queries else []
        return dict(map(CHUNK.load, chain.from_iterable(found)))

    def news(self, conversation_ids: Sequence[str], chunk_ids: Sequence[str]) -> dict[str, str]:
        """In one round trip, by id: the versions of these heads, and these chunks if they exist."""
        versions = Get(HEAD, conversation_ids, ("id", "version"))
        heads, chunks = self._backend.read([versions, Get(CHUNK, chunk_ids, CHUNK.fields)]).found
        return {row[0]: row[1] for row in heads} | dict(map(CHUNK.load, chunks))

    # Across conversations

    def mark_given_up_write(
        self, conversation: Conversation, turn_ids: set[str], since: float
    ) -> Patch:
        """The write that marks these turns' entries as given up. None is older than ``since``."""
        fields = ("id", "turn_id", "created_at")
        query = Range(ENTRY["conversation"], (conversation.id,), fields, 20, descending=True)
        newest = takewhile(
            lambda row: row[2] >= since, chain.from_iterable(self._backend.pages(query))
        )
        return Patch(ENTRY, [row[0] for row in newest if row[1] in turn_ids], {"is_given_up": True})

    def find(self, turn_ids: Sequence[str]) -> list[Turn]:
        """The turns with these ids that exist, in this order."""
        found = {turn.id: turn for turn in self._backend.get(TURN, turn_ids)}
        return [found[turn_id] for turn_id in turn_ids if turn_id in found]

    def due_heads(
        self, scopes: Sequence[Scope], limit: int | None, within: float, without: Collection[str]
    ) -> list[Due]:
        """The heads due ``within`` so long, earliest first, except the tenants in ``without``."""
        others: Where = (("tenant_ref", "not in", [*without]),) if without else ()
        due = Range(HEAD["due"], (), _DUE_FIELDS, limit or MAX_COUNT, None, FromNow(within), others)
        queries = [due._replace(group=(scope.id,), may_give_up=True) for scope in scopes]
        batches = (queries[at : at + _MOST_QUERIES] for at in range(0, len(queries), _MOST_QUERIES))
        answers = (rows for batch in batches for rows in self._backend.read(batch).found)
        found = (
            Due(at, Conversation(id_, *scope, unescape(key)), tenant_ref)
            for scope, rows in zip(scopes, answers, strict=True)
            for at, id_, key, tenant_ref, *_ in rows
        )
        return sorted(found)[:limit]

    def due(
        self, scopes: Sequence[Scope], limit: int | None = None, *, within: float = 0
    ) -> list[Conversation]:
        """The conversations of ``due_heads``."""
        return [each.conversation for each in self.due_heads(scopes, limit, within, ())]

    def busy(self, scope: Scope) -> list[Conversation]:
        """The conversations that have unfinished turns."""
        heads = self._backend.values(HEAD["due"], (scope.id,), ("key", "unfinished"))
        return [scope.conversation(unescape(key)) for key, count, *_ in heads if count]

    def wait_queues(self) -> Iterable[str]:
        """The wait queues in which any turn waits. Some may be of another key prefix, or empty."""
        return self._backend.groups(TURN["wait_queue"])

    def first_of_each_wait_queue(self) -> list[Turn]:
        return [turn for each in [*self.wait_queues()] for turn in self.in_wait_queue(each, 1)]

    def in_wait_queue(self, wait_queue: str, limit: int, since: float = 0) -> list[Turn]:
        """The first turns of a wait queue that arrived ``since`` that time, oldest first."""
        return self._first("wait_queue", wait_queue, limit, since)

    def failed(self, scope: Scope) -> Iterator[Turn]:
        return self._backend.records(TURN["status"], scope.id, "failed")

    def of_user(self, user_ref: str) -> Iterator[Turn]:
        """The turns with this ``user_ref`` or ``subject_ref``."""
        clicks = self._backend.records(TURN["subject"], user_ref)
        others = (turn for turn in clicks if turn.user_ref != user_ref)
        return chain(self._backend.records(TURN["user"], user_ref), others)

    def census(self, scope: Scope, now: float) -> Census:
        """Count a channel's turns, without reading those that wait or have failed."""
        backend, index, waits = self._backend, TURN["status"], (scope.id, "waiting")
        first = Range(index, waits, ("queued_at",), 1)
        queries = Count(index, waits), Count(index, (scope.id, "failed")), first
        [waiting], [failed], oldest = backend.read(queries).found
        held = backend.values(index, (scope.id, AWAITS_SUBSCRIPTION), ("queued_at", "position"))
        queued = [row for row in held if row[1] is not None]
        running = [
            *backend.values(index, (scope.id, "running"), ("lease_until", "conversation_ref"))
        ]
        dead = [row[1] for row in running if row[0] <= now]
        expired = backend.pages(Range(TURN["expiry"], (), ("scope",), BATCH, stop=now))
        return Census(
            waiting[0] + len(queued),
            min((row[0] for row in (*oldest, *queued)), default=now if waiting[0] else None),
            len(running) - len(dead),
            failed[0] - sum(row[0] == scope.id for page in expired for row in page),
            dead,
        )

    def sweep(self, batch_size: int, dry_run: bool) -> Iterator[int]:
        """Remove expired failed turns, each through its head, since a retry may race for it."""

        def remove(snapshot: Snapshot) -> tuple[bool, Change | None]:
            turn = snapshot.turn
            if turn is None or not turn.is_expired(snapshot.clock):
                return False, None
            return True, change(snapshot, forget=[turn])

        expired = Range(TURN["expiry"], (), TURN.fields, min(batch_size, PAGE), stop=NOW)
        for page in self._backend.pages(expired):
            turns = map(TURN.load, page)
            yield sum(dry_run or self.transact(t.conversation, remove, t.id) for t in turns)

    def _first(
        self, index: str, group: str, limit: int | None = None, start: float | None = None
    ) -> list[Turn]:
        query = Range(TURN[index], (group,), TURN.fields, limit or MAX_COUNT, start)
        return [*map(TURN.load, self._backend.find(query))]


def _snapshot_queries(
    conversation: Conversation, turn_id: str, action_id: str, durable: bool
) -> Iterator[Query]:
    own = (conversation.id,)
    yield Get(HEAD, own, HEAD.fields)
    yield Get(SUBSCRIPTION, own)
    yield Get(FINISHED_EVENT, (turn_id,), ID, IS_LIVE)
    yield Get(TURN, (turn_id,), TURN.fields, (), durable)
    yield Range(TURN["queue"], own, TURN.fields, 1)
    yield Range(TURN["due"], own, TURN.fields, 1)
    if action_id:
        yield Get(ACTION, (action_id,), ACTION.fields, (), durable)


def _writes(snapshot: Snapshot, change: Change) -> Iterator[Write]:
    """The writes that apply a change."""
    (id_, scope, channel, key), payloads = snapshot.conversation, change.payloads
    head = HEAD.row(change.head, id=id_, scope=scope, channel=channel, key=key)
    yield Patch(HEAD, (id_,), head) if snapshot.head.version else Add(HEAD, head)
    for turn in change.added:
        yield Add(TURN, TURN.row(turn, payload=payloads[turn.id]), _times_of(turn, snapshot))
    for turn in change.updated:
        row = TURN.row(turn, payload=payloads[turn.id]) if turn.id in payloads else TURN.row(turn)
        yield Patch(TURN, (turn.id,), row, _times_of(turn, snapshot), ("first_started_at",))
    for at in range(0, len(change.removed), BATCH):
        yield Delete(TURN, [turn.id for turn in change.removed[at : at + BATCH]])
    for turn_id, until in change.finished_events.items():
        yield Put(FINISHED_EVENT, {"id": turn_id, "expires_at": until})
    for action in change.actions:
        decision = {name: getattr(action, name) for name in CHANGING_FIELDS}
        yield Patch(ACTION, (action.id,), ACTION.to_stored(action.id, decision))
    if change.outbox_item:
        yield Delete(OUTBOX_ITEM, (change.outbox_item,))
    yield from change.other_writes


def _times_of(turn: Turn, snapshot: Snapshot) -> Mapping[str, Any]:
    """The times that the store's clock sets for a running turn: its first start, and its lease.

    The start is for ``EntryQuery.turn_id``. A lease is saved as the time that it has left, so a
    commit that waits long does not use it up.
    """
    if turn.status != "running":
        return NOTHING
    left = (turn.lease_until or 0) - snapshot.now()
    return {**_STARTS, "lease_until": left} if left > 0 else _STARTS


def _renewal(length: float, fences: list[Fence]) -> Patch:
    """The write that renews these leases. An owner is unique to one claim, so two lists suffice."""
    ids, owners = [fence.turn_id for fence in fences], [escape(fence.owner) for fence in fences]
    is_held: Where = (("owner", "in", owners), IS_LEASED)
    return Patch(TURN, ids, times={"lease_until": length}, where=is_held, skips_locked=True)

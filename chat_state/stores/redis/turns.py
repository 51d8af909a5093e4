from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

from chat_state.stores import damage
from chat_state.stores.arguments import MAX_COUNT
from chat_state.stores.codec import decode, dump
from chat_state.stores.packing import pack, unpack
from chat_state.stores.records import (
    Change,
    Conversation,
    Due,
    Fence,
    Head,
    Scope,
    Snapshot,
    StoredAction,
    Turn,
    TurnContents,
)
from chat_state.stores.redis.actions import to_action, undecided
from chat_state.stores.redis.client import (
    BATCH,
    Argument,
    OnClient,
    milliseconds,
    pairs,
    raw,
    records,
)
from chat_state.stores.turn_storage import TurnStorage


def _turn(conversation: Conversation | None, facts: list[Any] | None, record: Any) -> Turn | None:
    """From ``turn_lines``. Scripts parse no JSON, so a renewal moves only the facts' due time."""
    if facts is None:
        return None
    turn_id, due_at, position = facts
    with damage.passing_over(f"The record of turn {turn_id}"):
        turn = unpack(Turn, record)
        return turn._replace(lease_until=due_at) if turn.status == "running" else turn
    # It still has its position, so it gets its attempt. With no payload, that fails in plain sight.
    if conversation and position is not None:
        return Turn(conversation, turn_id, "waiting", position, ready_at=0.0)
    return None


def _head(version: str, record: Any) -> Head:
    with damage.passing_over("The head of a conversation"):
        return unpack(Head, record, version=version)
    return Head(version)


def _saving(turn: Turn, payload: str | None) -> list[Argument]:
    ranks = (turn.due_at, turn.position, turn.expires_at)
    users, in_line = (turn.user_ref, turn.subject_ref), (turn.line, turn.arrival)
    return [turn.id, dump(pack(turn)), turn.status, turn.owner, *ranks, *users, *in_line, payload]


def _deciding(action: StoredAction) -> list[Argument]:
    by = dump([action.decided_by, action.decider_ref])[1:-1]
    decision = (dump(action.choice), by, dump(action.decided_at), action.decider_ref)
    return [action.id, undecided(action), action.expires_at, *decision]


def _conversation(scope: Scope, key: bytes) -> Conversation:
    return scope.conversation(key.decode(errors="surrogatepass"))


class Turns(OnClient, TurnStorage):
    """A hash for each turn and head, with sets and sorted sets as their indexes."""

    def load(self, conversation: Conversation, turn_id: str = "", action_id: str = "") -> Snapshot:
        reply = self._client.run("turn_load", conversation.id, turn_id, action_id)
        (clock, subscribed, event_finished, version), head, *turns, action = records(reply)
        return Snapshot(
            conversation,
            clock,
            monotonic(),
            _head(version, head),
            bool(subscribed),
            bool(event_finished),
            _turn(conversation, *turns[0:2]),
            _turn(conversation, *turns[2:4]),
            _turn(conversation, *turns[4:6]),
            to_action(action),
        )

    def commit(self, snapshot: Snapshot, change: Change) -> bool:
        conversation, head = snapshot.conversation, change.head
        arguments: list[Argument] = [
            *(conversation.id, conversation.scope, raw(conversation.key), snapshot.head.version),
            "adds" if change.added else None,
            *(head.version, dump(pack(head)), "busy" if head.unfinished else None),
            *(head.due_at, milliseconds(head.expires_at), head.tenant_ref),
        ]
        until = change.finished_events
        removed: list[list[Argument]] = [
            [turn.id, milliseconds(until.get(turn.id))] for turn in change.removed
        ]
        saved = [_saving(turn, change.payloads.get(turn.id)) for turn in change.saved]
        for rows in (removed, saved, [*map(_deciding, change.actions)]):
            arguments += [len(rows), *(argument for row in rows for argument in row)]
        return bool(self._client.run_fenced("turn_commit", change.fence, *arguments))

    def renew(self, fence: Fence, ttl: float) -> None:
        self._client.run_fenced("turn_renew", fence, ttl)

    def renew_all(self, leases: Mapping[Fence, float]) -> dict[Fence, float]:
        return self._leases(leases)

    def time_left(self, fences: Collection[Fence]) -> dict[Fence, float]:
        return self._leases(dict.fromkeys(fences))

    def reconnect(self) -> None:
        self._client.reconnect()

    def contents(self, turn_id: str) -> TurnContents | None:
        fields = pairs(self._client.send("HGETALL", f"{self._prefix}turn:{turn_id}"))
        steps = {name[5:]: value for name, value in fields.items() if name.startswith("step:")}
        return TurnContents(fields.get("payload", ""), steps) if fields else None

    def news(self, conversation_ids: Sequence[str], steps: Mapping[str, str]) -> dict[str, str]:
        wanted = [part for id_ in conversation_ids for part in (f"head:{id_}", "version")]
        wanted += (part for id_, turn in steps.items() for part in (f"turn:{turn}", f"step:{id_}"))
        found = zip(
            [*conversation_ids, *steps], self._client.run("turn_news", *wanted), strict=True
        )
        return {id_: value.decode() for id_, value in found if value}

    def find(self, turn_ids: Sequence[str]) -> list[Turn]:
        return list(self._read([raw(turn_id) for turn_id in turn_ids]))

    def due_heads(
        self, scopes: Sequence[Scope], limit: int | None, within: float, without: Collection[str]
    ) -> list[Due]:
        ids = (scope.id for scope in scopes)
        by_scope = self._client.run("turn_due", limit or MAX_COUNT, within, " ".join(without), *ids)
        found = (
            Due(float(at), _conversation(scope, key), tenant_ref.decode())
            for scope, heads in zip(scopes, by_scope, strict=True)
            for key, at, tenant_ref in heads
        )
        return sorted(found)[:limit]

    def lines(self) -> list[str]:
        return [line.decode() for line in self._members("lines")]

    def in_line(self, line: str, limit: int, since: float = 0) -> list[Turn]:
        key = f"{self._prefix}line:{line}"
        ids = self._client.send("ZRANGEBYSCORE", key, since, "+inf", "LIMIT", 0, limit)
        turns = list(self._read(ids))
        if gone := set(ids) - {turn.id.encode() for turn in turns}:
            # A worker of 0.2.0 takes no turn out of its line.
            self._client.run("turn_leave_line", line, *gone)
        return [turn for turn in turns if turn.line == line]

    def busy(self, scope: Scope) -> list[Conversation]:
        return [_conversation(scope, key) for key in self._members(f"busy-in:{scope.id}")]

    def unfinished(self, conversation: Conversation, limit: int | None = None) -> list[Turn]:
        return self._ranked("order", conversation, limit)

    def by_due_time(self, conversation: Conversation) -> list[Turn]:
        return self._ranked("due", conversation, None)

    def failed(self, scope: Scope) -> Iterator[Turn]:
        return self._read(list(self._members(f"failed:{scope.id}")))

    def of_user(self, user_ref: str) -> Iterator[Turn]:
        return self._read(list(self._members(f"turns-of:{user_ref}")))

    def expired(self, batch_size: int) -> Iterator[list[Turn]]:
        index = f"{self._prefix}expiring-turns"
        # All ids at once: paging by score would skip the turns that tie at the end of a page.
        ids = self._client.send("ZRANGEBYSCORE", index, "-inf", self._client.now())
        for start in range(0, len(ids), batch_size):
            batch = ids[start : start + batch_size]
            turns = list(self._read(batch))
            if gone := set(batch) - {turn.id.encode() for turn in turns}:
                damage.report(f"The index of expiring turns named {len(gone)} that cannot be read")
                self._client.send("ZREM", index, *gone)
            yield turns

    def _leases(self, lengths: Mapping[Fence, float | None]) -> dict[Fence, float]:
        arguments = (part for f, length in lengths.items() for part in (f.turn_id, f.owner, length))
        left = decode(self._client.run("turn_leases", *arguments))
        return {fence: seconds for fence, seconds in zip(lengths, left, strict=True) if seconds}

    def _ranked(self, by: str, conversation: Conversation, limit: int | None) -> list[Turn]:
        index = f"{self._prefix}{by}:{conversation.id}"
        return list(
            self._read(self._client.send("ZRANGE", index, 0, (limit or 0) - 1), conversation)
        )

    def _members(self, key: str) -> set[bytes]:
        return {member for page in self._client.scan("SSCAN", key) for member in page}

    def _read(self, ids: list[bytes], conversation: Conversation | None = None) -> Iterator[Turn]:
        for start in range(0, len(ids), BATCH):
            batch = ids[start : start + BATCH]
            found = records(
                self._client.run("turn_read", conversation.id if conversation else "", *batch)
            )
            yield from filter(None, map(partial(_turn, conversation), found[::2], found[1::2]))

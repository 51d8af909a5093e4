from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import Any

from chat_state.stores.codec import decode, dump
from chat_state.stores.packing import pack, unpack
from chat_state.stores.records import (
    Change,
    Conversation,
    Fence,
    Head,
    Scope,
    Snapshot,
    StoredAction,
    Turn,
    TurnContents,
)
from chat_state.stores.redis.actions import to_action
from chat_state.stores.redis.client import BATCH, Argument, OnClient, milliseconds, pairs, raw
from chat_state.stores.storage import TurnStorage


def _turn(found: list[Any] | None) -> Turn | None:
    """From a record and its due time. Scripts parse no JSON, so a renewal moves only the latter."""
    if not found:
        return None
    turn = unpack(Turn, found[0])
    return turn._replace(lease_until=found[1]) if turn.status == "running" else turn


def _saving(turn: Turn, payload: str | None) -> list[Argument]:
    ranks = (turn.due_at, turn.position, turn.expires_at)
    users = (turn.user_ref, turn.subject_ref)
    return [turn.id, dump(pack(turn)), turn.status, turn.owner, *ranks, *users, payload]


def _deciding(action: StoredAction) -> list[Argument]:
    by = dump([action.decided_by, action.decider_ref])[1:-1]
    decision = (dump(action.choice), by, dump(action.decided_at), action.decider_ref)
    return [action.id, action.expires_at, *decision]


def _conversation(scope: Scope, key: bytes) -> Conversation:
    return scope.conversation(key.decode(errors="surrogatepass"))


class Turns(OnClient, TurnStorage):
    """A hash for each turn and head, with sets and sorted sets as their indexes."""

    def load(self, conversation: Conversation, turn_id: str = "", action_id: str = "") -> Snapshot:
        reply = decode(self._client.run("turn_load", conversation.id, turn_id, action_id))
        clock, head, subscribed, event_finished, turn, front, soonest, action = reply
        return Snapshot(
            conversation,
            clock,
            monotonic(),
            unpack(Head, head),
            bool(subscribed),
            bool(event_finished),
            _turn(turn),
            _turn(front),
            _turn(soonest),
            action and to_action(action),
        )

    def commit(self, snapshot: Snapshot, change: Change) -> bool:
        conversation, head = snapshot.conversation, change.head
        arguments: list[Argument] = [
            *(conversation.id, conversation.scope, raw(conversation.key), snapshot.head.version),
            *(head.version, dump(pack(head)), "busy" if head.unfinished else None),
            *(head.due_at, milliseconds(head.expires_at)),
        ]
        until = change.finished_events
        removed: list[list[Argument]] = [
            [turn.id, milliseconds(until.get(turn.id))] for turn in change.removed
        ]
        saved = [_saving(turn, change.payloads.get(turn.id)) for turn in change.saved]
        for rows in (removed, saved, [_deciding(change.action)] if change.action else []):
            arguments += [len(rows), *(argument for row in rows for argument in row)]
        return bool(self._client.run("turn_commit", *arguments))

    def renew(self, fence: Fence, ttl: float) -> None:
        self._client.run_fenced("turn_renew", fence, ttl)

    def contents(self, turn_id: str) -> TurnContents | None:
        fields = pairs(self._client.send("HGETALL", f"{self._prefix}turn:{turn_id}"))
        steps = {name[5:]: value for name, value in fields.items() if name.startswith("step:")}
        return TurnContents(fields["payload"], steps) if fields else None

    def find(self, turn_id: str) -> Turn | None:
        return next(self._read([raw(turn_id)]), None)

    def due(self, scopes: Sequence[Scope], limit: int | None = None) -> list[Conversation]:
        ids = (scope.id for scope in scopes)
        by_scope = self._client.run("turn_due", -1 if limit is None else limit, *ids)
        found = sorted(
            (float(due_at), _conversation(scope, key))
            for scope, ranked in zip(scopes, by_scope, strict=True)
            for key, due_at in zip(ranked[::2], ranked[1::2], strict=True)
        )
        return [conversation for _, conversation in found[:limit]]

    def busy(self, scope: Scope) -> list[Conversation]:
        self.due([scope], 1)  # It moves the conversations of format 1 into the set.
        return [_conversation(scope, key) for key in self._members(f"busy-in:{scope.id}")]

    def unfinished(self, conversation: Conversation) -> list[Turn]:
        order = f"{self._prefix}order:{conversation.id}"
        return list(self._read(self._client.send("ZRANGE", order, 0, -1)))

    def failed(self, scope: Scope) -> Iterator[Turn]:
        return self._read(self._members(f"failed:{scope.id}"))

    def of_user(self, user_ref: str) -> Iterator[Turn]:
        return self._read(self._members(f"turns-of:{user_ref}"))

    def expired(self, batch_size: int) -> Iterator[list[Turn]]:
        index = f"{self._prefix}expiring-turns"
        # All ids at once: paging by score would skip the turns that tie at the end of a page.
        ids = self._client.send("ZRANGEBYSCORE", index, "-inf", self._client.now())
        for start in range(0, len(ids), batch_size):
            yield list(self._read(ids[start : start + batch_size]))

    def _members(self, key: str) -> set[bytes]:
        return {member for page in self._client.scan("SSCAN", key) for member in page}

    def _read(self, ids: Iterable[bytes]) -> Iterator[Turn]:
        ids = list(ids)
        for start in range(0, len(ids), BATCH):
            found = decode(self._client.run("turn_read", *ids[start : start + BATCH]))
            yield from filter(None, map(_turn, found))

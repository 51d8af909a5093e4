from collections.abc import Iterable, Iterator
from time import monotonic
from typing import Any

from chat_state.stores.codec import decode, dump
from chat_state.stores.packing import unpack_action, unpack_turn
from chat_state.stores.records import (
    Change,
    Conversation,
    Fence,
    Head,
    Scope,
    Turn,
    TurnContents,
    View,
)
from chat_state.stores.redis.client import BATCH, Argument, OnClient, milliseconds, pairs, raw
from chat_state.stores.storage import TurnStorage


def _turn(found: list[Any] | None) -> Turn | None:
    """A record, and the ``due_at`` that renewals keep beside it."""
    return unpack_turn(found[0])._replace(due_at=found[1]) if found else None


def _saving(turn: Turn | None, payload: str) -> list[Argument]:
    if turn is None:
        return [None] * 9
    places = (turn.due_at, turn.position, turn.expires_at)
    return [turn.id, dump(turn), turn.owner, *places, turn.user_ref, turn.subject_ref, payload]


class Turns(OnClient, TurnStorage):
    def load(self, conversation: Conversation, turn_id: str = "", action_id: str = "") -> View:
        reply = decode(self._client.run("turn_load", conversation.id, turn_id, action_id))
        clock, head, subscribed, finished, turn, front, soonest, action = reply
        return View(
            conversation,
            clock,
            monotonic(),
            Head(*head),
            bool(subscribed),
            bool(finished),
            _turn(turn),
            _turn(front),
            _turn(soonest),
            action and unpack_action(action),
        )

    def commit(self, view: View, change: Change) -> bool:
        conversation, head = view.conversation, change.head
        arguments: list[Argument] = [
            *(conversation.id, conversation.scope, raw(conversation.key)),
            *(view.head.version, head.version, dump(head)),
            None if head.unfinished else milliseconds(head.expires_at),
            *(change.removed.id if change.removed else None, milliseconds(change.receipt_until)),
            *_saving(change.added or change.updated, change.payload),
        ]
        if action := change.action:
            by = dump([action.decided_by, action.decider_ref])[1:-1]
            arguments += [action.id, action.expires_at, dump(action.choice), by]
            arguments += [dump(action.decided_at), action.decider_ref]
        return bool(self._client.run("turn_commit", *arguments))

    def renew(self, fence: Fence, ttl: float) -> None:
        self._client.run_fenced("turn_renew", fence, ttl)

    def contents(self, turn_id: str) -> TurnContents | None:
        fields = pairs(self._client.send("HGETALL", f"{self._prefix}turn:{turn_id}"))
        steps = {name[5:]: value for name, value in fields.items() if name.startswith("step:")}
        return TurnContents(fields["payload"], steps) if fields else None

    def find(self, turn_id: str) -> Turn | None:
        return next(self._read([raw(turn_id)]), None)

    def busy(self, scope: Scope) -> list[Conversation]:
        keys = {
            key for page in self._client.scan("HSCAN", f"busy:{scope.id}") for key in page[1::2]
        }
        return [scope.conversation(key.decode(errors="surrogatepass")) for key in keys]

    def unfinished(self, conversation: Conversation) -> Iterator[Turn]:
        order = f"{self._prefix}order:{conversation.id}"
        return self._read(self._client.send("ZRANGE", order, 0, -1))

    def failed(self, scope: Scope) -> Iterator[Turn]:
        return self._members(f"failed:{scope.id}")

    def of_user(self, user_ref: str) -> Iterator[Turn]:
        return self._members(f"turns-of:{user_ref}")

    def expired(self, batch_size: int) -> Iterator[list[Turn]]:
        index, start, cutoff = f"{self._prefix}expiring-turns", "-inf", self._client.now()
        while ids := self._client.send(
            "ZRANGEBYSCORE", index, start, cutoff, "LIMIT", 0, batch_size
        ):
            if turns := list(self._read(ids)):
                yield turns
                start = f"({turns[-1].expires_at or cutoff!r}"

    def _members(self, key: str) -> Iterator[Turn]:
        return self._read({id_ for page in self._client.scan("SSCAN", key) for id_ in page})

    def _read(self, ids: Iterable[bytes]) -> Iterator[Turn]:
        ids = list(ids)
        for start in range(0, len(ids), BATCH):
            found = decode(self._client.run("turn_read", *ids[start : start + BATCH]))
            yield from filter(None, map(_turn, found))

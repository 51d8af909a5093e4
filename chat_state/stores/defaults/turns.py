from collections.abc import Iterator
from time import monotonic

from chat_state.stores.defaults.actions import read_action, save_decision
from chat_state.stores.defaults.fence import pass_fence, read_turn
from chat_state.stores.defaults.index import Index
from chat_state.stores.defaults.journal import Journaled, Name, Transaction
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
from chat_state.stores.storage import TurnStorage


def _indexes(turn: Turn | None) -> set[Name]:
    if turn is None:
        return set()
    names: set[Name] = {("turns of", ref) for ref in (turn.user_ref, turn.subject_ref) if ref}
    if turn.expires_at is not None:
        names.add(("expiring turns",))
    if turn.status == "failed":
        return names | {("failed", turn.conversation.scope)}
    return names | {("unfinished", turn.conversation.id), (turn.status, turn.conversation.id)}


def _turns(tx: Transaction, *name: str) -> Iterator[Turn]:
    return filter(None, (read_turn(tx, turn_id) for turn_id in Index(tx, *name)))


def _replace(tx: Transaction, turn_id: str, turn: Turn | None) -> None:
    before, after = _indexes(read_turn(tx, turn_id)), _indexes(turn)
    for name in before - after:
        Index(tx, *name).remove(turn_id)
    for name in after - before:
        Index(tx, *name).add(turn_id)
    tx.put(("turn", turn_id), turn and [list(turn.conversation), *turn[1:]])


def _remove(tx: Transaction, turn_id: str) -> None:
    _replace(tx, turn_id, None)
    tx.delete("payload", turn_id)
    steps = Index(tx, "steps", turn_id)
    for step_id in list(steps):
        tx.delete("step", step_id)
        steps.remove(step_id)


class Turns(Journaled, TurnStorage):
    def load(self, conversation: Conversation, turn_id: str = "", action_id: str = "") -> View:
        with self._journal.transaction() as tx:
            oldest_waiting = next(_turns(tx, "waiting", conversation.id), None)
            claimable = filter(None, [oldest_waiting, *_turns(tx, "running", conversation.id)])
            return View(
                conversation,
                tx.now,
                monotonic(),
                Head(*tx.get("head", conversation.id) or ()),
                subscribed=bool(tx.get("subscribed", conversation.id)),
                finished=bool(turn_id and tx.get("receipt", turn_id)),
                turn=read_turn(tx, turn_id) if turn_id else None,
                front=next(_turns(tx, "unfinished", conversation.id), None),
                soonest=min(claimable, key=lambda turn: turn.due_at or 0, default=None),
                action=read_action(tx, action_id) if action_id else None,
            )

    def commit(self, view: View, change: Change) -> bool:
        conversation, head = view.conversation, change.head
        with self._journal.transaction() as tx:
            if Head(*tx.get("head", conversation.id) or ()).version != view.head.version:
                return False
            busy = Index(tx, "busy", conversation.scope)
            (busy.add if head.unfinished else busy.remove)(conversation.key)
            ttl = None if head.unfinished else max(head.expires_at - tx.now, 0.001)
            tx.put(("head", conversation.id), list(head), ttl)
            for turn in filter(None, (change.added, change.updated)):
                _replace(tx, turn.id, turn)
            if change.added:
                tx.put(("payload", change.added.id), change.payload)
            if change.removed:
                _remove(tx, change.removed.id)
                if change.receipt_until and change.receipt_until > tx.now:
                    tx.put(("receipt", change.removed.id), True, change.receipt_until - tx.now)
            if change.action:
                save_decision(tx, change.action)
            return True

    def renew(self, fence: Fence, ttl: float) -> None:
        with self._journal.transaction() as tx:
            if turn := pass_fence(tx, fence):
                _replace(tx, turn.id, turn._replace(due_at=tx.now + ttl))

    def contents(self, turn_id: str) -> TurnContents | None:
        with self._journal.transaction() as tx:
            steps = {step_id: tx.get("step", step_id) for step_id in Index(tx, "steps", turn_id)}
            payload = tx.get("payload", turn_id)
            return payload and TurnContents(payload, steps)

    def find(self, turn_id: str) -> Turn | None:
        with self._journal.transaction() as tx:
            return read_turn(tx, turn_id)

    def busy(self, scope: Scope) -> list[Conversation]:
        with self._journal.transaction() as tx:
            return [scope.conversation(key) for key in Index(tx, "busy", scope.id)]

    def unfinished(self, conversation: Conversation) -> list[Turn]:
        return self._list("unfinished", conversation.id)

    def failed(self, scope: Scope) -> list[Turn]:
        return self._list("failed", scope.id)

    def of_user(self, user_ref: str) -> list[Turn]:
        return self._list("turns of", user_ref)

    def expired(self, batch_size: int) -> Iterator[list[Turn]]:
        with self._journal.transaction() as tx:
            due = [
                turn for turn in _turns(tx, "expiring turns") if (turn.expires_at or 0) <= tx.now
            ]
        for start in range(0, len(due), batch_size):
            yield due[start : start + batch_size]

    def _list(self, *name: str) -> list[Turn]:
        with self._journal.transaction() as tx:
            return list(_turns(tx, *name))

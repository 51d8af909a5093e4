from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice, takewhile
from time import monotonic

from chat_state.stores import damage
from chat_state.stores.defaults.actions import read_action, save_decision
from chat_state.stores.defaults.fence import is_leased, pass_fence, read_turn
from chat_state.stores.defaults.index import Index
from chat_state.stores.defaults.journal import Journaled, Name, Transaction
from chat_state.stores.defaults.ranking import Ranking
from chat_state.stores.defaults.transcripts import note_first_start
from chat_state.stores.packing import pack
from chat_state.stores.records import (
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
from chat_state.stores.turn_storage import TurnStorage


def _indexes(turn: Turn | None) -> set[Name]:
    if turn is None:
        return set()
    names: set[Name] = {("turns of", ref) for ref in (turn.user_ref, turn.subject_ref) if ref}
    if turn.expires_at is not None:
        names.add(("expiring turns",))
    if turn.status == "failed":
        names.add(("failed", turn.conversation.scope))
    return names


def _turns(tx: Transaction, *name: str) -> Iterator[Turn]:
    return filter(None, (read_turn(tx, turn_id) for turn_id in Index(tx, *name)))


def _ranked(tx: Transaction, by: str, conversation: Conversation) -> Iterator[Turn]:
    ranking = Ranking(tx, by, conversation.id)
    for score, turn_id in ranking:
        if turn := read_turn(tx, turn_id):
            yield turn
        else:
            damage.report(f"The record of turn {turn_id} is missing")
            ranking.move(turn_id, score, None)


def replace_turn(
    tx: Transaction, conversation: Conversation, turn_id: str, new: Turn | None
) -> None:
    old = read_turn(tx, turn_id)
    before, after = _indexes(old), _indexes(new)
    for name in before - after:
        Index(tx, *name).remove(turn_id)
    for name in after - before:
        Index(tx, *name).add(turn_id)
    for by, score in (("queue", "position"), ("due", "due_at")):
        scores = (getattr(turn, score, None) for turn in (old, new))
        Ranking(tx, by, conversation.id).move(turn_id, *scores)
    if old and old.line:
        (line := Ranking(tx, "line", old.line)).move(turn_id, old.arrival, None)
        if not any(line):
            Index(tx, "lines").remove(old.line)
    if new and new.line:
        Ranking(tx, "line", new.line).move(turn_id, None, new.arrival)
        Index(tx, "lines").add(new.line)
    tx.put(("turn", turn_id), new and pack(new))


def _remove(tx: Transaction, turn: Turn) -> None:
    replace_turn(tx, turn.conversation, turn.id, None)
    tx.delete("payload", turn.id)
    tx.delete("first start", turn.id)
    steps = Index(tx, "steps", turn.id)
    for step_id in list(steps):
        tx.delete("step", step_id)
        steps.remove(step_id)


def _leased(tx: Transaction, fences: Collection[Fence]) -> dict[Fence, Turn]:
    turns = {fence: read_turn(tx, fence.turn_id) for fence in fences}
    return {fence: turn for fence, turn in turns.items() if turn and is_leased(tx, turn, fence)}


def read_head(tx: Transaction, conversation: Conversation) -> Head:
    return tx.record(Head, "head", conversation.id) or Head()


def _due_heads(tx: Transaction, scope: Scope, until: float) -> Iterator[Due]:
    for at, key in takewhile(lambda pair: pair[0] <= until, Ranking(tx, "due in", scope.id)):
        conversation = scope.conversation(key)
        yield Due(at, conversation, read_head(tx, conversation).tenant_ref)


def replace_head(tx: Transaction, conversation: Conversation, old: Head, new: Head) -> None:
    if bool(old.unfinished) != bool(new.unfinished):
        busy = Index(tx, "busy in", conversation.scope)
        (busy.add if new.unfinished else busy.remove)(conversation.key)
    Ranking(tx, "due in", conversation.scope).move(conversation.key, old.due_at, new.due_at)
    ttl = max(new.expires_at - tx.now, 0.001) if new.due_at is None else None
    tx.put(("head", conversation.id), pack(new), ttl)


class Turns(Journaled, TurnStorage):
    def load(self, conversation: Conversation, turn_id: str = "", action_id: str = "") -> Snapshot:
        with self._journal.transaction() as tx:
            head = read_head(tx, conversation)
            return Snapshot(
                conversation,
                tx.now,
                monotonic(),
                head,
                subscribed=bool(tx.get("subscribed", conversation.id)),
                event_finished=bool(turn_id and tx.get("receipt", turn_id)),
                turn=read_turn(tx, turn_id) if turn_id else None,
                front=next(_ranked(tx, "queue", conversation), None),
                soonest=next(_ranked(tx, "due", conversation), None),
                action=read_action(tx, action_id) if action_id else None,
            )

    def commit(self, snapshot: Snapshot, change: Change) -> bool:
        conversation = snapshot.conversation
        with self._journal.transaction() as tx:
            if (head := read_head(tx, conversation)).version != snapshot.head.version:
                return False
            pass_fence(tx, change.fence)
            replace_head(tx, conversation, head, change.head)
            for turn in change.saved:
                replace_turn(tx, conversation, turn.id, turn)
                if turn.status == "running":
                    note_first_start(tx, turn)
            for turn_id, payload in change.payloads.items():
                tx.put(("payload", turn_id), payload)
            for turn in change.removed:
                _remove(tx, turn)
            for turn_id, until in change.finished_events.items():
                if until > tx.now:
                    tx.put(("receipt", turn_id), True, until - tx.now)
            for action in change.actions:
                save_decision(tx, action)
            return True

    def renew(self, fence: Fence, ttl: float) -> None:
        with self._journal.transaction() as tx:
            if turn := pass_fence(tx, fence):
                replace_turn(
                    tx, turn.conversation, turn.id, turn._replace(lease_until=tx.now + ttl)
                )

    def renew_all(self, leases: Mapping[Fence, float]) -> dict[Fence, float]:
        with self._journal.transaction() as tx:
            live = _leased(tx, leases)
            for fence, turn in live.items():
                renewed = turn._replace(lease_until=tx.now + leases[fence])
                replace_turn(tx, turn.conversation, turn.id, renewed)
            return {fence: leases[fence] for fence in live}

    def time_left(self, fences: Collection[Fence]) -> dict[Fence, float]:
        with self._journal.transaction() as tx:
            return {f: (turn.lease_until or 0) - tx.now for f, turn in _leased(tx, fences).items()}

    def contents(self, turn_id: str) -> TurnContents | None:
        with self._journal.transaction() as tx:
            if read_turn(tx, turn_id) is None:
                return None
            steps = {step_id: tx.get("step", step_id) for step_id in Index(tx, "steps", turn_id)}
            return TurnContents(tx.get("payload", turn_id) or "", steps)

    def news(self, conversation_ids: Sequence[str], steps: Mapping[str, str]) -> dict[str, str]:
        with self._journal.transaction() as tx:
            heads = {id_: tx.record(Head, "head", id_) for id_ in conversation_ids}
            versions = {id_: head.version for id_, head in heads.items() if head}
            return versions | {id_: value for id_ in steps if (value := tx.get("step", id_))}

    def find(self, turn_ids: Sequence[str]) -> list[Turn]:
        with self._journal.transaction() as tx:
            return list(filter(None, (read_turn(tx, turn_id) for turn_id in turn_ids)))

    def due_heads(
        self, scopes: Sequence[Scope], limit: int | None, within: float, without: Collection[str]
    ) -> list[Due]:
        with self._journal.transaction() as tx:
            heads = (_due_heads(tx, scope, tx.now + within) for scope in scopes)
            wanted = ((due for due in each if due.tenant_ref not in without) for each in heads)
            return sorted(due for each in wanted for due in islice(each, limit))[:limit]

    def lines(self) -> list[str]:
        with self._journal.transaction() as tx:
            return list(Index(tx, "lines"))

    def in_line(self, line: str, limit: int, since: float = 0) -> list[Turn]:
        with self._journal.transaction() as tx:
            ids = (id_ for arrival, id_ in Ranking(tx, "line", line) if arrival >= since)
            return list(islice(filter(None, (read_turn(tx, id_) for id_ in ids)), limit))

    def busy(self, scope: Scope) -> list[Conversation]:
        with self._journal.transaction() as tx:
            return [scope.conversation(key) for key in Index(tx, "busy in", scope.id)]

    def unfinished(self, conversation: Conversation, limit: int | None = None) -> list[Turn]:
        return self._first_by("queue", conversation, limit)

    def by_due_time(self, conversation: Conversation) -> list[Turn]:
        return self._first_by("due", conversation, None)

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

    def _first_by(self, by: str, conversation: Conversation, limit: int | None) -> list[Turn]:
        with self._journal.transaction() as tx:
            return list(islice(_ranked(tx, by, conversation), limit))

    def _list(self, *name: str) -> list[Turn]:
        with self._journal.transaction() as tx:
            return list(_turns(tx, *name))

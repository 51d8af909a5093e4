"""Rewrites a channel's stored content. The eleven methods cannot list values, lists or queues."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from chat_state.stores.arguments import MAX_SECONDS
from chat_state.stores.defaults.index import Index, in_batches
from chat_state.stores.defaults.journal import Journal, Name, Transaction
from chat_state.stores.records import Scope, Turn
from chat_state.stores.storage import Rewrite
from chat_state.stores.turn_storage import TurnStorage

_BATCH = 100
_CONTENT = ("text", "data", "terms", "error")


def rewrite(
    journal: Journal, turns: TurnStorage, scopes: Sequence[Scope], change: Rewrite
) -> Iterator[int]:
    def changed(value: Any) -> Any:
        """A state, payload or step is text. The others are records, and an entry's is in a list."""
        if isinstance(value, list):
            return [changed(value[0]), *value[1:]]
        if isinstance(value, dict):
            return value | {name: change(value[name]) for name in _CONTENT if name in value}
        return value and change(value)

    def visit(kind: str, tx: Transaction, id_: str) -> bool:
        if is_changed := (new := changed(old := tx.get(kind, id_))) != old:
            tx.put((kind, id_), new)
        return bool(is_changed)

    indexes: list[tuple[str, Name]] = [("entry", ("entries",)), ("action", ("actions",))]
    for kind, index in (*indexes, *(("state", ("threads in", scope.id)) for scope in scopes)):
        yield from in_batches(journal, index, _BATCH, partial(visit, kind))
    for id_ in chain.from_iterable(map(_with_dependents, _turns(turns, scopes))):
        with journal.transaction() as tx:
            steps = [("step", step_id) for step_id in Index(tx, "steps", id_)]
            count = sum(
                visit(kind, tx, each) for kind, each in [("turn", id_), ("payload", id_), *steps]
            )
        yield count


def _turns(turns: TurnStorage, scopes: Sequence[Scope]) -> Iterator[Turn]:
    for conversation in turns.due(scopes, within=2 * MAX_SECONDS):
        yield from (*turns.unfinished(conversation), *turns.by_due_time(conversation))
    for scope in scopes:
        yield from turns.failed(scope)


def _with_dependents(turn: Turn) -> list[str]:
    return [turn.id, *turn.dependent_ids]

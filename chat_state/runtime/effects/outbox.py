"""Makes a change follow the caller's transaction: it happens if and only if that commits."""

from collections.abc import Callable
from functools import partial
from typing import Any

from chat_state.process.transactions import defer_to_commit, open_transactions
from chat_state.runtime.setup import Setup
from chat_state.stores.codec import load_json, store_json

Item = dict[str, Any]
Apply = Callable[[Setup, Item], object]


def after_commit(setup: Setup, item: Item, apply: Apply, go_on: Callable[[], object]) -> None:
    """In a transaction on the store's database, the item is kept, so that it outlives a crash."""
    outbox = setup.storage.outbox
    work: Callable[[], object] = partial(apply, setup, item)
    if outbox and setup.turns.using in {each.alias for each in open_transactions()}:
        work = partial(take, setup, outbox.add(setup.scope, store_json(item)), apply)
    defer_to_commit(lambda: (work(), go_on()))


def take(setup: Setup, number: int, apply: Apply) -> None:
    outbox = setup.storage.outbox
    assert outbox
    outbox.take(number, lambda stored: apply(setup, load_json(stored)))

"""Makes a change follow the caller's transaction: it happens if and only if that commits."""

from collections.abc import Callable
from functools import partial
from typing import Any

from chat_state.process.transactions import defer_to_commit, open_transactions
from chat_state.runtime.setup import Setup
from chat_state.stores import outbox
from chat_state.stores.codec import dump, load_json

Item = dict[str, Any]
Apply = Callable[[Setup, Item], object]


def after_commit(setup: Setup, item: Item, apply: Apply, go_on: Callable[[], object]) -> None:
    """The item is kept in the transaction's database, so that it outlives a crash."""
    work: Callable[[], object] = partial(apply, setup, item)
    aliases = sorted(
        {each.alias for each in open_transactions()}, key=lambda alias: alias != setup.turns.using
    )
    if using := next(filter(setup.outbox.can_use, aliases), None):
        work = partial(take, setup, setup.outbox.add(using, setup.scope, dump(item)), apply)
    defer_to_commit(lambda: (work(), go_on()))


def take(setup: Setup, stored: outbox.Item, apply: Apply) -> None:
    setup.outbox.take(stored, lambda value: apply(setup, load_json(value)))

"""Makes a change follow the caller's transaction: it happens if and only if that commits."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from chat_state.process.transactions import defer_to_commit, open_transactions
from chat_state.runtime.setup import Setup
from chat_state.stores.codec import dump
from chat_state.stores.records import Conversation

T = TypeVar("T")
Item = dict[str, Any]


def after_commit(
    setup: Setup,
    conversation: Conversation,
    user_id: str | None,
    item: Item,
    apply: Callable[[Item, int | None], T],
    go_on: Callable[[T | None], object],
) -> None:
    """Apply ``item`` once the caller's transaction commits.

    The item is kept in the transaction's database, so that it outlives a crash. ``apply`` is as for
    ``Outbox.take``. ``go_on`` gets its result, or None if someone else applied the item first.
    """
    outbox, own = setup.outbox, setup.turns.using
    work: Callable[[], T | None] = partial(apply, item, None)
    aliases = sorted({each.alias for each in open_transactions()}, key=lambda alias: alias != own)
    if using := next(filter(outbox.can_use, aliases), None):
        stored = outbox.add(
            using, conversation, conversation.in_scope.user_ref(user_id), dump(item)
        )
        work = partial(outbox.take, stored, partial(apply, item))
    defer_to_commit(lambda: go_on(work()))

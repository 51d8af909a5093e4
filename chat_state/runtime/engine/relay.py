"""Applies what waited for a transaction: at its commit, or later if the process died then."""

from collections.abc import Sequence
from contextlib import suppress

from chat_state.exceptions import MissingKey
from chat_state.log import logger
from chat_state.runtime import events
from chat_state.runtime.effects import outbox
from chat_state.runtime.effects.timers import Timers
from chat_state.runtime.engine.admission import Admission
from chat_state.runtime.setup import Setup
from chat_state.stores import damage
from chat_state.stores.codec import load_json


def apply_item(setup: Setup, item: outbox.Item) -> None:
    if "timer" in item:
        Timers.apply_item(setup, item)
    else:
        Admission.of_committed(setup, events.unpack(item["payload"]), item["tenant"]).admit()


def catch_up(setups: Sequence[Setup], limit: int | None = None) -> int:
    """Apply the items that these channels of one store have left, and count them."""
    by_scope, count = {setup.scope.id: setup for setup in setups}, 0
    for item in setups[0].outbox.committed([setup.scope for setup in setups]):
        try:
            outbox.take(by_scope[item.scope], item, apply_item)
        except (MissingKey, *damage.ERRORS) as error:
            logger.error(
                "Item %d of the outbox cannot be read (%s).", item.number, type(error).__name__
            )
        else:
            if (count := count + 1) == limit:
                break
    return count


def is_of_user(user_id: str, stored: str) -> bool:
    """Whether an item, as ``Outbox`` gives it, is a notice or a timer of this user's."""
    with damage.passing_over("An item of the outbox"), suppress(MissingKey):
        item = load_json(stored)
        return user_id == (
            item["user_id"] if "timer" in item else events.unpack(item["payload"]).user_id
        )
    return False

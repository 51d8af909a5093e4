"""Applies what waited for a transaction: at its commit, or later if the process died then."""

from collections.abc import Sequence
from itertools import islice

from chat_state.exceptions import MissingKey
from chat_state.log import logger
from chat_state.runtime import events
from chat_state.runtime.effects import outbox
from chat_state.runtime.effects.timers import Timers
from chat_state.runtime.engine.admission import Admission
from chat_state.runtime.setup import Setup


def apply_item(setup: Setup, item: outbox.Item) -> None:
    if "timer" in item:
        Timers.apply_item(setup, item)
    else:
        Admission.of_committed(setup, events.unpack(item["payload"]), item["tenant"]).admit()


def catch_up(setups: Sequence[Setup], limit: int | None = None) -> int:
    """Apply the items that these channels of one store have left, and count them."""
    by_scope, count = {setup.scope.id: setup for setup in setups}, 0
    storage = setups[0].storage.outbox
    left = storage.committed([setup.scope for setup in setups]) if storage else ()
    for number, scope in islice(left, limit):
        try:
            outbox.take(by_scope[scope], number, apply_item)
            count += 1
        except (ValueError, MissingKey) as error:
            logger.error("Item %d of the outbox cannot be read (%s).", number, type(error).__name__)
    return count

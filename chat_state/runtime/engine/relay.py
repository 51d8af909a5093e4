"""Applies outbox items: when their transaction commits, or later if the process died then."""

from collections.abc import Iterator, Sequence
from functools import partial

from chat_state.exceptions import MissingKey, StoreUnavailable
from chat_state.log import logger
from chat_state.runtime import events
from chat_state.runtime.effects import outbox
from chat_state.runtime.effects.timers import Timers
from chat_state.runtime.engine.admission import Admission, Verdict
from chat_state.runtime.events.payload import Outcome
from chat_state.runtime.setup import Setup
from chat_state.stores import damage
from chat_state.stores.codec import load_json
from chat_state.stores.outbox import Item
from chat_state.stores.records import Snapshot


def admit_item(
    setup: Setup, earlier: Snapshot | None, item: outbox.Item, number: int | None
) -> Verdict | None:
    """Record a notice, as ``Outbox.take`` asks. None if it is a duplicate by now."""
    admission = Admission.of_committed(
        setup, events.unpack(item["payload"]), item["tenant"], number
    )
    verdict = admission.admit(None, earlier)
    return verdict if isinstance(verdict, Verdict) and verdict.outcome == Outcome.QUEUED else None


def _apply(setup: Setup, stored: Item) -> None:
    if value := setup.outbox.value(stored):
        item, admit = load_json(value), partial(admit_item, setup, None)
        apply = partial(Timers.apply_item, setup) if "timer" in item else admit
        setup.outbox.take(stored, partial(apply, item))


def catch_up(setups: Sequence[Setup], limit: int | None = None) -> int:
    """Apply the items that these channels of one store have left, and count them."""
    by_scope, count = {setup.scope.id: setup for setup in setups}, 0
    for item in _left_by(setups):
        try:
            _apply(by_scope[item.scope], item)
        except (MissingKey, *damage.ERRORS) as error:
            logger.error(
                "Item %d of the outbox cannot be read (%s).", item.number, type(error).__name__
            )
        else:
            if (count := count + 1) == limit:
                break
    return count


def _left_by(setups: Sequence[Setup]) -> Iterator[Item]:
    """Yield these channels' committed outbox items, from each database.

    If a database other than the store's is unavailable, only its own items are held up.
    """
    first = setups[0]
    for using in first.outbox.aliases():
        try:
            yield from first.outbox.committed(using, [setup.scope for setup in setups])
        except StoreUnavailable as error:
            if using == first.turns.using:
                raise
            logger.warning("The outbox in the database %r cannot be read: %s", using, error)

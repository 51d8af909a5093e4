"""Gathers what the transitions of a failed turn need: its event, and the follow-ups behind it."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from chat_state.exceptions import InvalidValue
from chat_state.runtime.payloads import Failure, Payload
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import transitions
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Snapshot, Turn
from chat_state.stores.storage import TurnStorage


def fail(
    setup: Setup, snapshot: Snapshot, turn: Turn, error: BaseException, *, needs_operator: bool
) -> Change:
    """The change that ends a turn as failed."""
    payload = _to_report(setup, turn)
    return transitions.fail(
        snapshot,
        setup.rules,
        turn,
        error,
        needs_operator=needs_operator,
        follow_ups=_left_without_subscription(setup.turns, snapshot, turn),
        report=payload and (lambda failed: payload._replace(failure=Failure.of(failed)).pack()),
    )


def follow_ups_of(turns: TurnStorage, failed: Sequence[Turn]) -> list[Turn]:
    """The follow-ups that still wait for these failed turns."""
    ids = [turn_id for turn in failed for turn_id in turn.follow_ups.split()]
    return [turn for turn in turns.find(ids) if turn.position is None] if ids else []


def _to_report(setup: Setup, turn: Turn) -> Payload | None:
    if turn.kind == "failure" or turn.failure_reported or not setup.handlers.takes_failures:
        return None
    contents = setup.turns.contents(turn.id)
    with suppress(InvalidValue):  # With its event gone, there is nobody to tell.
        return contents and Payload.unpack(contents.payload)
    return None


def _left_without_subscription(turns: TurnStorage, snapshot: Snapshot, turn: Turn) -> list[Turn]:
    """Up to the next message that runs anyway, since that may yet subscribe for those after it."""
    if turn.kind != "message" or snapshot.subscribed or snapshot.head.unfinished < 2:
        return []
    messages = [each for each in turns.unfinished(turn.conversation) if each.kind == "message"]
    behind = (each for each in messages if (each.position or 0) > (turn.position or 0))
    return list(takewhile(lambda each: each.status == AWAITS_SUBSCRIPTION, behind))

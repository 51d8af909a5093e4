"""Gathers what the transition to failed needs: the turn's event, and what depends on it."""

from itertools import takewhile

from chat_state.runtime.payloads import Failure
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import transitions
from chat_state.runtime.turns.dependents import dependents_of, payload_of
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Snapshot, Turn
from chat_state.stores.storage import TurnStorage


def fail(
    setup: Setup, snapshot: Snapshot, turn: Turn, error: BaseException, *, needs_operator: bool
) -> Change:
    """The change that ends a turn as failed."""
    is_news = turn.kind != "failure" and not turn.failure_reported
    payload = payload_of(setup.turns, turn) if is_news and setup.handlers.takes_failures else None
    follow_ups = _left_without_subscription(setup.turns, snapshot, turn)
    return transitions.fail(
        snapshot,
        setup.rules,
        turn,
        error,
        needs_operator=needs_operator,
        dependents=dependents_of(setup.turns, [turn]) + follow_ups,
        report=payload and (lambda failed: payload._replace(failure=Failure.of(failed)).pack()),
    )


def _left_without_subscription(turns: TurnStorage, snapshot: Snapshot, turn: Turn) -> list[Turn]:
    """Up to the next message that runs anyway, since that may yet subscribe for those after it."""
    if turn.kind != "message" or snapshot.subscribed or snapshot.head.unfinished < 2:
        return []
    messages = [each for each in turns.unfinished(turn.conversation) if each.kind == "message"]
    behind = (each for each in messages if (each.position or 0) > (turn.position or 0))
    return list(takewhile(lambda each: each.status == AWAITS_SUBSCRIPTION, behind))

"""Lets a test skip the wait for a retry, a burst, a timer or a timeout."""

import math
from contextlib import ExitStack
from typing import Any

from chat_state import Channel, signals
from chat_state.process.testing import sharing_context_with_turns
from chat_state.process.waiting import run_on_loop, sleep_unless_cancelled
from chat_state.runtime.delivery.wakes import wakes
from chat_state.runtime.engine import recovery, transitions
from chat_state.runtime.engine.dependents import dependents_of
from chat_state.runtime.engine.isolation import may_start
from chat_state.runtime.policy.modes import due_at
from chat_state.runtime.setup import Setup
from chat_state.stores import arguments
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Conversation, Snapshot


def advance(channel: Channel[Any], seconds: arguments.Duration) -> int:
    """Run, with no sleep and in order, the turns that would fall due in that time. Counts them.

    Calls add up. No clock is changed: the waiting turns and timers are made older. The turns see
    the test's context, so an override such as ``agent.override`` holds for them. It waits for
    this process's background workers, also for the turns that they were running already.
    """
    left = arguments.seconds(seconds, "seconds", allow_zero=True)
    started: list[str] = []

    def count(turn_id: str, **details: object) -> None:
        started.append(turn_id)

    with sharing_context_with_turns(), ExitStack() as stack:
        _wait_for_workers()
        signals.turn_started.connect(count, sender=channel)
        stack.callback(signals.turn_started.disconnect, count, sender=channel)
        _run_due_turns(channel.setup)
        while left > 0:
            left -= _skip_to_next_turn(channel.setup, left)
            _run_due_turns(channel.setup)
    return len(started)


async def aadvance(channel: Channel[Any], seconds: arguments.Duration) -> int:
    """The async twin of ``advance``."""
    return await run_on_loop(advance, channel, seconds)


def _run_due_turns(setup: Setup) -> None:
    recovery.resume(setup)
    _wait_for_workers()


def _wait_for_workers() -> None:
    # Inside a transaction, a worker could be waiting for the caller's locks.
    while wakes.load and may_start():
        sleep_unless_cancelled(0.001)


def _skip_to_next_turn(setup: Setup, at_most: float) -> float:
    """Make the waiting turns and timers older until one is due, and return by how much."""
    turns = setup.turns
    conversations = turns.due([setup.scope], within=2 * arguments.MAX_SECONDS)
    # Where no turn can run, as inside a transaction, one that is due must not keep time standing.
    waits = [_seconds_until_due(setup, each) for each in conversations] if may_start() else []
    step, failed = min([at_most, *waits]), list(turns.failed(setup.scope))

    def skip(snapshot: Snapshot) -> tuple[None, Change]:
        queue = turns.unfinished(conversation := snapshot.conversation)
        leaders = queue + [turn for turn in failed if turn.conversation == conversation]
        aging = [turn for turn in turns.by_due_time(conversation) if not turn.lease_until]
        aging += [turn for turn in queue if turn.status == AWAITS_SUBSCRIPTION]
        aging += [turn for turn in dependents_of(turns, leaders) if turn.status == "backup"]
        return None, transitions.skip_time(snapshot, aging, step)

    for conversation in {*conversations, *(turn.conversation for turn in failed if turn.backups)}:
        turns.transact(conversation, skip)
    return step


def _seconds_until_due(setup: Setup, conversation: Conversation) -> float:
    snapshot = setup.turns.load(conversation)
    turn = setup.rules.mode.upcoming(snapshot)
    if turn is None or turn.status == "running":
        return math.inf
    return max(due_at(turn, snapshot.clock) - snapshot.clock, 0)

"""Lets a test skip the wait for a retry, a burst, a timer or a timeout."""

from collections.abc import Iterator
from typing import Any

from chat_state import Channel, signals
from chat_state.process.testing import sharing_context_with_turns
from chat_state.process.waiting import run_on_loop, sleep_unless_cancelled
from chat_state.runtime.engine import recovery, transitions
from chat_state.runtime.engine.dependents import dependents_of
from chat_state.runtime.engine.isolation import may_start
from chat_state.runtime.policy.modes import due_at
from chat_state.runtime.setup import Setup
from chat_state.stores import arguments
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Conversation, Snapshot, Turn


def advance(channel: Channel[Any], seconds: arguments.Duration) -> int:
    """Run, with no sleep and in order, the turns that would fall due in that time. Counts them.

    Calls add up. No clock is changed: the waiting turns and timers are made older. The turns see
    the test's context, so an override such as ``agent.override`` holds for them. If a background
    worker gets to one of them first, this waits for it.
    """
    left = arguments.seconds(seconds, "seconds", allow_zero=True)
    started: list[str] = []

    def count(turn_id: str, **details: object) -> None:
        started.append(turn_id)

    signals.turn_started.connect(count, sender=channel)
    try:
        with sharing_context_with_turns():
            _pass_time(channel.setup, left)
    finally:
        signals.turn_started.disconnect(count, sender=channel)
    return len(started)


async def aadvance(channel: Channel[Any], seconds: arguments.Duration) -> int:
    """The async twin of ``advance``."""
    return await run_on_loop(advance, channel, seconds)


def _pass_time(setup: Setup, left: float) -> None:
    earlier_owners = {turn.owner for turn, _ in _next_turns(setup) if turn.status == "running"}
    _run_due_turns(setup, earlier_owners)
    while left > 0:
        left -= _skip_to_next_turn(setup, left)
        _run_due_turns(setup, earlier_owners)


def _run_due_turns(setup: Setup, earlier_owners: set[str]) -> None:
    """Run the due turns, and wait for those that workers took, except these earlier ones."""
    recovery.resume(setup)
    while any(
        turn.owner not in earlier_owners if turn.status == "running" else not wait
        for turn, wait in _next_turns(setup)
    ):
        sleep_unless_cancelled(0.001)
        recovery.resume(setup)


def _unfinished_conversations(setup: Setup) -> list[Conversation]:
    return setup.turns.due([setup.scope], within=2 * arguments.MAX_SECONDS)


def _next_turns(setup: Setup) -> Iterator[tuple[Turn, float]]:
    """Each conversation's next turn, with the seconds until it is due."""
    # Where no turn can run, as inside a transaction, one that is due must not keep time standing.
    for snapshot in map(setup.turns.load, _unfinished_conversations(setup) if may_start() else ()):
        if turn := setup.rules.mode.upcoming(snapshot):
            yield turn, max(due_at(turn, snapshot.clock) - snapshot.clock, 0)


def _skip_to_next_turn(setup: Setup, at_most: float) -> float:
    """Make the waiting turns and timers older until one is due, and return by how much."""
    step = min([at_most, *(wait for turn, wait in _next_turns(setup) if turn.status != "running")])
    turns, conversations = setup.turns, _unfinished_conversations(setup)
    failed = list(turns.failed(setup.scope))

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

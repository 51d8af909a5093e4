"""Lets a test skip the wait for a retry, a burst, a timer or a timeout."""

import math
from functools import partial
from typing import Any

from chat_state import Channel
from chat_state.process.callers import Caller, run_blocking, run_on_loop
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import order, recovery, transitions
from chat_state.stores import arguments
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Conversation, Snapshot


def advance(channel: Channel[Any], seconds: arguments.Duration) -> int:
    """Run, with no sleep and in order, the turns that would fall due in that time. Counts them.

    Calls add up. No clock is changed: the waiting turns and timers are made older.
    """
    return run_blocking(partial(_advance, channel.setup, seconds))


async def aadvance(channel: Channel[Any], seconds: arguments.Duration) -> int:
    """The async twin of ``advance``."""
    return await run_on_loop(channel.store, partial(_advance, channel.setup, seconds))


async def _advance(setup: Setup, seconds: arguments.Duration, caller: Caller) -> int:
    left = arguments.seconds(seconds, "seconds", allow_zero=True)
    count = await recovery.resume(setup, caller)
    while left > 0:
        left -= await caller.store(_skip_to_next_turn, setup, left)
        count += await recovery.resume(setup, caller)
    return count


def _skip_to_next_turn(setup: Setup, at_most: float) -> float:
    conversations = setup.turns.due([setup.scope], within=2 * arguments.MAX_SECONDS)
    step = min([at_most, *(_wait_of(setup, conversation) for conversation in conversations)])

    def skip(snapshot: Snapshot) -> tuple[None, Change]:
        conversation = snapshot.conversation
        turns = [turn for turn in setup.turns.by_due_time(conversation) if not turn.lease_until]
        turns += [
            t for t in setup.turns.unfinished(conversation) if t.status == AWAITS_SUBSCRIPTION
        ]
        return None, transitions.skip_time(snapshot, turns, step)

    for conversation in conversations:
        setup.turns.transact(conversation, skip)
    return step


def _wait_of(setup: Setup, conversation: Conversation) -> float:
    snapshot = setup.turns.load(conversation)
    turn = order.upcoming(snapshot, setup.rules)
    if turn is None or turn.status == "running":
        return math.inf
    # A turn that is due and did not run, as inside a transaction, must not keep time standing.
    return max(order.due_at(turn, snapshot.clock) - snapshot.clock, 0) or math.inf

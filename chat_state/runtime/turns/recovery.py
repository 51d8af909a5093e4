"""Finds the turns that are due, and gets them going."""

from chat_state.process.callers import Caller, run_blocking
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns.runner import Runner
from chat_state.stores.records import Conversation

JOB = "resume_turns"


async def resume(setup: Setup, caller: Caller) -> int:
    """Run them here, whatever the delivery: this must work while the broker is down."""
    count = 0
    for conversation in await caller.store(_due, setup):
        if caller.cancellation:
            break
        runner = Runner(setup, conversation)
        await runner.drain(caller)
        count += runner.count
    return count


def resume_by_delivery(setup: Setup) -> None:
    """Have them run where the channel's turns usually do."""
    for conversation in _due(setup):
        run_blocking(Runner(setup, conversation).proceed)


def run_one(setup: Setup, key: str, turn_id: str) -> None:
    """One turn, then the back of the broker's queue, so that other conversations get theirs."""
    # A burst sends many messages for the same turn. Did each run whatever is next, the burst
    # would fill the broker's queue with its own turns. In parallel mode each is meant to.
    only = None if setup.rules.mode == "parallel" else turn_id
    runner = Runner(setup, setup.scope.conversation(key))
    if run_blocking(lambda caller: runner.run_next(caller, only)):
        run_blocking(runner.proceed)


def _due(setup: Setup) -> list[Conversation]:
    setup.store.storage.jobs.mark(JOB)
    return setup.turns.due([setup.scope])

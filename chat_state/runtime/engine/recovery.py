"""Finds the turns that are due, and gets them going."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from chat_state.exceptions import StoreUnavailable
from chat_state.log import logger
from chat_state.process.callers import Caller, LoopCaller, run_blocking
from chat_state.process.testing import in_isolated_test
from chat_state.process.threads import resume_pool
from chat_state.runtime.engine import lines, relay, workers
from chat_state.runtime.engine.isolation import may_start
from chat_state.runtime.engine.runner import Runner
from chat_state.runtime.engine.shutdown import shutdown
from chat_state.runtime.setup import Setup
from chat_state.stores.outages import persistently
from chat_state.stores.records import Conversation
from chat_state.stores.turn_storage import PATIENCE

JOB = "resume_turns"
# One conversation can time out on a row that is locked. This many mean that the store is away.
_MAX_OUTAGES = 8


async def resume(setup: Setup, caller: Caller) -> int:
    """Run them here, whatever the delivery: this must work while the broker is down."""
    return await drain_all(setup, caller, await caller.store(_due, setup))


def resume_by_delivery(setup: Setup) -> None:
    """Have them run where the channel's turns usually do."""
    if setup.delivery.runs_in_caller():
        run_blocking(partial(resume, setup))
    elif due := _due(setup):
        workers.start(setup)
        setup.delivery.wake_again(setup.store, setup.scope, due)


async def proceed_all(setup: Setup, caller: Caller, conversations: list[Conversation]) -> None:
    """After an operator's change: run or wake, as the delivery says."""
    if await caller.store(setup.delivery.runs_in_caller):
        with suppress(StoreUnavailable):  # The change is made, and resume will find the turns.
            await drain_all(setup, caller, conversations)
        return
    workers.start(setup)
    for conversation in conversations:
        await Runner(setup, conversation).proceed(caller)


async def drain_all(setup: Setup, caller: Caller, conversations: Iterable[Conversation]) -> int:
    """Run their turns, and those that these call from a line. Counts the turns."""
    workers.start(setup)
    count, left = 0, list(conversations)
    while left:
        runners, left = [Runner(setup, conversation) for conversation in left], []
        for runner in runners:
            runner.called = left
        await _drain_side_by_side(setup, caller, runners)
        count += sum(runner.count for runner in runners)
    return count


async def _drain_side_by_side(setup: Setup, caller: Caller, runners: list[Runner]) -> None:
    """So that a slow or hung handler holds up only its own."""
    outages: list[StoreUnavailable] = []

    async def drain(runner: Runner, caller: Caller) -> None:
        try:
            if len(outages) < _MAX_OUTAGES:
                await runner.drain(caller)
        except StoreUnavailable as error:
            outages.append(error)
        except Exception:
            logger.exception("A conversation of channel %r could not be resumed", setup.name)

    async def drain_some(queue: Iterable[Runner]) -> None:
        for runner in queue:
            if not caller.cancellation:
                await drain(runner, caller)

    if len(runners) < 2 or await caller.store(_must_stay_in_this_thread):
        await drain_some(runners)
    elif isinstance(caller, LoopCaller):
        queue = iter(runners)
        await caller.wait_out(
            asyncio.gather(*(drain_some(queue) for _ in range(resume_pool.limit)))
        )
    else:
        with shutdown.listening():  # This may be the main thread, which is about to block.
            for job in [
                resume_pool.submit(partial(run_blocking, partial(drain, r))) for r in runners
            ]:
                job.result()
    if outages:
        raise outages[0]


def _must_stay_in_this_thread() -> bool:
    return in_isolated_test() or not may_start()


def job_of(setup: Setup) -> str:
    """The name under which the store notes when this channel was last resumed."""
    return f"{JOB} {setup.scope.id}"


def _due(setup: Setup) -> list[Conversation]:
    persistently(partial(setup.storage.jobs.mark, job_of(setup)), PATIENCE)
    persistently(partial(relay.catch_up, [setup]), PATIENCE)
    persistently(partial(lines.tend, [setup]), PATIENCE)
    return persistently(partial(setup.turns.due, [setup.scope]), PATIENCE)

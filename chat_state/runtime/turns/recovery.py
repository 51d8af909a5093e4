"""Finds the turns that are due, and gets them going."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from chat_state.exceptions import StoreUnavailable
from chat_state.process.callers import Caller, LoopCaller, run_blocking
from chat_state.process.testing import in_isolated_test
from chat_state.process.threads import adopting_thread, resume_pool
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import wrapper
from chat_state.runtime.turns.runner import Runner
from chat_state.stores.outages import persistently
from chat_state.stores.records import Conversation
from chat_state.stores.transaction import PATIENCE

logger = logging.getLogger("chat_state")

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
        wakes = [Runner(setup, conversation).wake for conversation in due]
        setup.delivery.wake_again(setup.store, setup.scope, wakes)


def answer(setup: Setup, key: str, turn_id: str) -> None:
    """Answer a wake in the background pool."""
    runner = Runner(setup, setup.scope.conversation(key))
    run_blocking(partial(runner.answer_wake, turn_id=turn_id))


def answer_as_worker(setup: Setup, key: str, turn_id: str) -> None:
    """Answer a wake in a task of Celery's or Django's, whose thread is the turn's to use."""
    runner = Runner(setup, setup.scope.conversation(key), is_worker=True)
    with adopting_thread():
        run_blocking(partial(runner.answer_wake, turn_id=turn_id))


async def proceed_all(setup: Setup, caller: Caller, conversations: list[Conversation]) -> None:
    """After an operator's change: run or wake, as the delivery says."""
    if await caller.store(setup.delivery.runs_in_caller):
        with suppress(StoreUnavailable):  # The change is made, and resume will find the turns.
            await drain_all(setup, caller, conversations)
        return
    for conversation in conversations:
        await Runner(setup, conversation).proceed(caller)


async def drain_all(setup: Setup, caller: Caller, conversations: Iterable[Conversation]) -> int:
    """Side by side, so that a slow or hung handler holds up only its own. Counts the turns."""
    runners = [Runner(setup, conversation) for conversation in conversations]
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
        await caller.outlast(asyncio.gather(*(drain_some(queue) for _ in range(resume_pool.limit))))
    else:
        jobs = [resume_pool.submit(partial(run_blocking, partial(drain, each))) for each in runners]
        for job in jobs:
            job.result()
    if outages:
        raise outages[0]
    return sum(runner.count for runner in runners)


def _must_stay_in_this_thread() -> bool:
    return in_isolated_test() or not wrapper.may_start()


def _due(setup: Setup) -> list[Conversation]:
    persistently(partial(setup.store.storage.jobs.mark, JOB), PATIENCE)
    return persistently(partial(setup.turns.due, [setup.scope]), PATIENCE)

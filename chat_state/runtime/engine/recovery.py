"""Finds the turns that are due, and gets them going."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from chat_state.exceptions import StoreUnavailable
from chat_state.log import logger
from chat_state.process.testing import in_isolated_test
from chat_state.process.threads import resume_pool
from chat_state.process.waiting import (
    AnyFuture,
    caller,
    detach,
    in_greenlet,
    result_of,
    run_on_loop,
)
from chat_state.runtime.engine import relay, wait_queues, workers
from chat_state.runtime.engine.isolation import may_start
from chat_state.runtime.engine.runner import Runner
from chat_state.runtime.engine.shutdown import shutdown
from chat_state.runtime.setup import Setup
from chat_state.stores.chat.swap import PATIENCE
from chat_state.stores.outages import retry_on_outage
from chat_state.stores.records import Conversation

JOB = "resume_turns"
# One conversation can time out on a row that is locked. This many mean that the store is away.
_MAX_OUTAGES = 8


def resume(setup: Setup) -> int:
    """Run the channel's due turns in this process, and count them.

    The delivery is bypassed, since this must work while the broker is down.
    """
    return drain_all(setup, _due(setup))


def resume_by_delivery(setup: Setup) -> None:
    """Have the channel's due turns run wherever its delivery usually runs them."""
    if setup.delivery.runs_in_caller():
        resume(setup)
    elif due := _due(setup):
        workers.start(setup)
        setup.delivery.wake_again(setup.store, setup.scope, due)


def proceed_all(setup: Setup, conversations: list[Conversation]) -> None:
    """After an operator's change, run these conversations' turns or wake workers for them."""
    if setup.delivery.runs_in_caller():
        with suppress(StoreUnavailable):  # The change is made, and resume will find the turns.
            drain_all(setup, conversations)
        return
    workers.start(setup)
    for conversation in conversations:
        Runner(setup, conversation).proceed()


def drain_all(setup: Setup, conversations: Iterable[Conversation]) -> int:
    """Run these conversations' turns, and the parked turns that they wake. Return the count."""
    workers.start(setup)
    count, left = 0, list(conversations)
    while left:
        runners, left = [Runner(setup, conversation) for conversation in left], []
        for runner in runners:
            runner.woken = left
        _drain_side_by_side(setup, runners)
        count += sum(runner.count for runner in runners)
    return count


def _drain_side_by_side(setup: Setup, runners: list[Runner]) -> None:
    """Drain the runners concurrently, so that a slow or hung handler holds up only its own."""
    outages: list[StoreUnavailable] = []
    resumer = caller()

    def drain(runner: Runner) -> None:
        try:
            if len(outages) < _MAX_OUTAGES:
                runner.drain()
        except StoreUnavailable as error:
            outages.append(error)
        except Exception:
            logger.exception("A conversation of channel %r could not be resumed", setup.name)

    def drain_some(queue: Iterable[Runner]) -> None:
        for runner in queue:
            if not resumer.cancellation and not caller().cancellation:
                drain(runner)

    if len(runners) < 2 or in_isolated_test() or not may_start():
        drain_some(runners)
    else:
        queue, count = iter(runners), min(len(runners), resume_pool.limit)
        with shutdown.listening():  # This may be the main thread, which is about to block.
            for job in [_start(partial(drain_some, queue)) for _ in range(count)]:
                result_of(job)
    if outages:
        raise outages[0]


def _start(work: Callable[[], None]) -> AnyFuture[None]:
    return detach(run_on_loop(work)) if in_greenlet() else resume_pool.submit(work)


def job_of(setup: Setup) -> str:
    """The name under which the store notes when this channel was last resumed."""
    return f"{JOB} {setup.scope.id}"


def _due(setup: Setup) -> list[Conversation]:
    retry_on_outage(partial(setup.storage.jobs.mark, job_of(setup)), PATIENCE)
    retry_on_outage(partial(relay.catch_up, [setup]), PATIENCE)
    retry_on_outage(partial(wait_queues.wake_parked, [setup]), PATIENCE)
    return retry_on_outage(partial(setup.turns.due, [setup.scope]), PATIENCE)

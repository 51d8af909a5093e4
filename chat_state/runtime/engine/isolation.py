"""Where a turn may start, and how one that is not the caller's own is kept from its context."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextvars import Context
from functools import partial
from typing import TypeVar

from chat_state.internals import keeping_the_waiting_thread
from chat_state.process.callers import Caller, Logic, LoopCaller, detach, run_blocking, run_on_loop
from chat_state.process.handler_connections import own_connections, with_own_connections
from chat_state.process.testing import in_isolated_test
from chat_state.process.threads import helper_pool
from chat_state.process.transactions import open_transactions, transactions_around_loop
from chat_state.runtime.engine.shutdown import shutdown
from chat_state.runtime.setup import Setup

T = TypeVar("T")


def may_start() -> bool:
    """Not in a process that is stopping, and not inside the caller's transaction.

    A rollback would take the handler's rows but leave its turn finished. The handler must also
    see what the caller is about to commit, and wait for none of its locks.
    """
    return not shutdown.has_begun and not open_transactions()


async def run_isolated(
    caller: Caller, setup: Setup, turn: Logic[T], overrun: Future[None] | None
) -> T | None:
    """With ``overrun``, a sync caller's turn gets another thread, and is left once that is done.

    Without, this thread is a worker's, which has nothing to hide.
    """
    if isinstance(caller, LoopCaller):
        run = run_on_loop(setup.store, turn)
        isolated = (
            keeping_the_waiting_thread if transactions_around_loop() else with_own_connections
        )
        return await caller.wait_out(detach(isolated(run), context=Context()))
    if in_isolated_test():
        return Context().run(run_blocking, turn)
    if overrun is None:
        return Context().run(_run_cleanly, turn)
    running = helper_pool.submit(partial(_run_cleanly, turn))
    wait([running, overrun], return_when=FIRST_COMPLETED)  # type: ignore[arg-type]
    return running.result() if running.done() else None


def _run_cleanly(turn: Logic[T]) -> T:
    with own_connections():
        return run_blocking(turn)

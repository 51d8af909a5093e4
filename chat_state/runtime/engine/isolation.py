"""Where a turn may start, and how one that is not the caller's own is kept from its context."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import TypeVar

from chat_state.internals import run_in_context
from chat_state.process.callers import Caller, Logic, LoopCaller, detach, run_blocking, run_on_loop
from chat_state.process.testing import context_for_turn, in_isolated_test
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
    context = context_for_turn()
    if isinstance(caller, LoopCaller):
        return await caller.wait_out(detach(run_on_loop(setup.store, turn), context=context))
    run = partial(run_in_context, context, partial(run_blocking, turn))
    if overrun is None or in_isolated_test():
        return run()
    running = helper_pool.submit(run)
    wait([running, overrun], return_when=FIRST_COMPLETED)  # type: ignore[arg-type]
    return running.result() if running.done() else None


def needs_own_connections(caller: Caller, *, is_callers_own: bool) -> bool:
    """A turn keeps those of a test case, or of the thread whose ``dispatch`` is running it."""
    if isinstance(caller, LoopCaller):
        return not transactions_around_loop()
    return not (is_callers_own or in_isolated_test())

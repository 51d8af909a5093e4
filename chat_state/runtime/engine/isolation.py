"""Where a turn may start, and how one that is not the caller's own is kept from its context."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from chat_state.internals import run_in_context
from chat_state.process.testing import context_for_turn, in_isolated_test
from chat_state.process.threads import helper_pool
from chat_state.process.transactions import open_transactions, transactions_around_loop
from chat_state.process.waiting import Flag, in_greenlet, wait
from chat_state.runtime.engine.shutdown import shutdown

T = TypeVar("T")


def may_start() -> bool:
    """Whether a turn may start here: not during shutdown, nor in the caller's transaction.

    A rollback would take the handler's rows but leave its turn finished. The handler must also
    see what the caller is about to commit, and wait for none of its locks.
    """
    return not shutdown.has_begun and not open_transactions()


def run_isolated(turn: Callable[[], T], overrun: Flag | None) -> T | None:
    """Run a turn in a context apart from the caller's.

    With ``overrun``, the turn gets another thread, and None is returned if that flag is set first.
    Without, the caller is a worker's thread or a greenlet, and the turn runs in it directly.
    """
    run = partial(run_in_context, context_for_turn(), turn)
    if overrun is None or in_isolated_test():
        return run()
    wait(running := helper_pool.submit(run), overrun)
    return running.result() if running.done() else None


def needs_own_connections(*, is_callers_own: bool) -> bool:
    """Whether a turn needs Django connections of its own.

    It keeps those of a test case, or of the thread whose ``dispatch`` is running it.
    """
    if in_greenlet():
        return not transactions_around_loop()
    return not (is_callers_own or in_isolated_test())

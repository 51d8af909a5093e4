"""Starts a background worker: on the shared event loop for async handlers, or else in a thread."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from django.core.exceptions import ImproperlyConfigured

from chat_state.log import logger
from chat_state.process.loop import shared_loop
from chat_state.process.threads import background_pool
from chat_state.runtime.delivery.wakes import wakes
from chat_state.runtime.setup import Setup

Work = Callable[[], object]


def start(setup: Setup, tenant_ref: str, work: Work) -> None:
    """Start ``work`` on the shared loop if all the handlers are async, or else in a thread.

    With handlers of both kinds, the worker claims in a thread, and may then move to the loop.
    """
    if not (setup.handlers.are_all_async and start_on_loop(tenant_ref, work)):
        wakes.enter(tenant_ref, in_thread=True)
        background_pool.submit(partial(_work, tenant_ref, work, in_thread=True))


def start_on_loop(tenant_ref: str, work: Work) -> bool:
    """Start ``work`` on the shared loop.

    Returns False if there can be no loop. The handler's call then says why, as its turn's error.
    """
    with suppress(ImproperlyConfigured):
        shared_loop.ensure_started()
        wakes.enter(tenant_ref, in_thread=False)
        shared_loop.start_greenlet(partial(_work, tenant_ref, work, in_thread=False))
        return True
    return False


def _work(tenant_ref: str, work: Work, *, in_thread: bool) -> None:
    try:
        work()
    except BaseException as error:
        logger.exception("Work in the background ended with %s", type(error).__name__)
    finally:
        wakes.leave(tenant_ref, in_thread=in_thread)

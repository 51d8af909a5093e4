"""Runs a background worker in a thread, and moves it to the event loop for an async handler."""

from contextlib import suppress
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from chat_state.process.callers import Logic, run_blocking, run_on_loop
from chat_state.process.loop import shared_loop
from chat_state.process.threads import background_pool, log_error
from chat_state.runtime.delivery.wakes import wakes


def start_in_thread(tenant_ref: str, logic: Logic[Any]) -> None:
    """For a worker that has entered ``wakes``."""

    def work() -> None:
        try:
            run_blocking(logic)
        finally:
            wakes.leave(tenant_ref, in_thread=True)

    background_pool.start(work)


def move_to_loop(tenant_ref: str, store: object, logic: Logic[Any]) -> bool:
    """False if there can be no loop. The handler's call then says why, as its turn's error."""
    with suppress(ImproperlyConfigured):
        running = shared_loop.start(partial(run_on_loop, store, logic))
        wakes.enter(tenant_ref, in_thread=False)
        running.add_done_callback(lambda _: wakes.leave(tenant_ref, in_thread=False))
        running.add_done_callback(log_error)
        return True
    return False

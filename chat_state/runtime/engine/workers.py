"""Answers wakes: those of a task, and those that are queued in this process."""

import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial

from chat_state.exceptions import StoreUnavailable
from chat_state.log import logger
from chat_state.process.threads import adopting_thread, per_process
from chat_state.runtime.delivery.background import BackgroundDelivery
from chat_state.runtime.delivery.wakes import Wake, wakes
from chat_state.runtime.engine import background
from chat_state.runtime.engine.reservations import is_reserved
from chat_state.runtime.engine.runner import Runner
from chat_state.runtime.setup import Setup, all_setups
from chat_state.stores.records import Conversation

_taken_over: list[Setup] = []


def answer_in_task(setup: Setup, key: str, turn_id: str) -> None:
    runner = Runner(setup, setup.scope.conversation(key), is_task=True)
    with adopting_thread():
        runner.answer_wake(turn_id)


def run_in_this_pool(setups: list[Setup]) -> None:
    """From now on, run these channels' turns in this process's pool, whatever their delivery."""
    _taken_over[:] = [replace(each, delivery=BackgroundDelivery(each.rules)) for each in setups]


def in_pool() -> list[Setup]:
    """The channels whose turns all run in this process's pool."""
    return _taken_over or [setup for setup in all_setups() if setup.delivery.runs_in_pool]


def start(setup: Setup) -> None:
    """Start answering wakes if the channel needs it. Call this before waking a worker for it."""
    if setup.delivery.runs_in_pool and not setup.delivery.runs_in_caller():
        start_answering()


def start_answering() -> None:
    """Start the thread that hands queued wakes to workers, unless this process has it."""
    per_process(wakes, "answering", _start_thread)


def _start_thread() -> bool:
    threading.Thread(target=_answer_all, name="chat_state-wakes", daemon=True).start()
    return True


def _answer_all() -> None:
    while True:
        wake = wakes.take()
        try:
            if setup := _setup_of(wake.conversation):
                background.start(setup, wake.tenant_ref, partial(_answer, setup, wake))
        except Exception:
            logger.exception("No worker could be started for channel %r", wake.conversation.channel)
        finally:
            wakes.leave(wake.tenant_ref, in_thread=True)


def _setup_of(conversation: Conversation) -> Setup | None:
    named = (each for each in (*_taken_over, *all_setups()) if each.name == conversation.channel)
    return next((setup for setup in named if setup.scope.id == conversation.scope), None)


def _answer(setup: Setup, wake: Wake) -> None:
    if setup.delivery.needs_auto_resume:
        _resume_unless_reserved(setup, wake.conversation)
    else:
        Runner(setup, wake.conversation).answer_wake(wake.turn_id)


def _resume_unless_reserved(setup: Setup, conversation: Conversation) -> None:
    """Run the next turn here. The channel's own delivery then goes on with the conversation."""
    with suppress(StoreUnavailable):  # The watcher logs the outage, and finds the turn again.
        if (turn_id := _unreserved_turn_id(setup, conversation)) is not None:
            Runner(setup, conversation).answer_wake(turn_id)


def _unreserved_turn_id(setup: Setup, conversation: Conversation) -> str | None:
    """The id of the conversation's next turn, or None if that turn is reserved.

    It is empty if there is no turn, in which case the head needs correcting.
    """
    snapshot = setup.turns.load(conversation)
    if (turn := setup.rules.mode.upcoming(snapshot)) is None:
        return ""
    return None if is_reserved(setup, turn, snapshot.clock) else turn.id

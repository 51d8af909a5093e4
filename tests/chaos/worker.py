"""The processes of a chaos run: those that take the platform's events, and Celery's workers."""

import logging
import os
import warnings
from contextlib import suppress

from django.conf import settings
from django.db import connections

from chat_state import Click, Message, signals
from chat_state.exceptions import LeaseLost, StoreUnavailable
from chat_state.fields import new_id
from chat_state.runtime.effects import lease
from chat_state.runtime.effects.log import StepLog
from chat_state.runtime.engine import admission, wait_queues
from chat_state.runtime.policy import modes
from chat_state.runtime.upkeep.watcher import watcher

SABOTAGE = ("fencing", "recovery", "steps", "cap")


def sabotage(what):
    if what == "fencing":
        write = StepLog.write

        def write_anyway(self, operation, record):
            try:
                return write(self, operation, record)
            except LeaseLost:
                return operation(None)

        StepLog.write = write_anyway
    elif what == "recovery":
        due_at = modes.due_at
        modes.due_at = lambda turn, clock: due_at(turn, clock) + 1800 * bool(turn.owner)
    elif what == "steps":
        contents = lease.Lease.contents
        lease.Lease.contents = lambda self: contents(self)._replace(steps={})
        step = StepLog.step
        StepLog.step = lambda self, record: step(self, record)._replace(id=new_id())
    elif what == "cap":
        wait_queues.take_slot = lambda *arguments: True


def size_for_one_machine():
    """Four workers share two cores, and a lease lasts a second."""
    settings.CHAT_STATE_THREADS = {"background": 4}
    for database in connections.settings.values():
        database["CONN_MAX_AGE"] = 600


def tape_failures(tape):
    def note(conversation, error, **_):
        tape.add("failed", conversation, str(error))

    signals.turn_failed.connect(note, weak=False)


def serve(channel, agents, pipe):
    """Dispatches what it is handed, and resumes when it is handed nothing."""
    admit = admission.Admission.admit

    def admit_and_answer(self, *arguments):
        """Answer the platform as soon as the event is recorded, before its turn runs."""
        verdict = admit(self, *arguments)
        if isinstance(verdict, admission.Verdict):
            pipe.send("answered")
        return verdict

    admission.Admission.admit = admit_and_answer
    while True:
        pipe.send("idle")
        event = pipe.recv()
        with suppress(LeaseLost, StoreUnavailable):
            if isinstance(event, Message | Click):
                channel.dispatch(event)
            elif event:
                if event.take(agents):
                    pipe.send("answered")
            elif channel.delivery == "background":
                watcher.start()
            else:
                channel.resume(), agents and agents.resume()


def work_for_celery():
    from celery import current_app
    from celery.exceptions import SecurityWarning

    import chat_state.tasks  # noqa: F401

    warnings.simplefilter("ignore", SecurityWarning)  # About running as root, at each restart.
    # They use the database, and would not survive its faults.
    os.environ["CELERY_SKIP_CHECKS"] = "1"
    quiet = {"without_mingle": True, "without_gossip": True, "without_heartbeat": True}
    options = {"pool": "threads", "concurrency": 2, "prefetch_multiplier": 1, "quiet": True}
    current_app.Worker(
        loglevel=logging.CRITICAL, redirect_stdouts=False, **quiet, **options
    ).start()

"""Celery tasks. ``app.autodiscover_tasks()`` imports this, which puts them on beat's schedule."""

from datetime import timedelta
from typing import Any

from celery import current_app, shared_task
from celery.signals import beat_init
from django.conf import settings
from django.utils.timezone import now

from chat_state.runtime import registry
from chat_state.runtime.delivery.celery import RUN_TURN, end_of_round
from chat_state.runtime.engine import recovery, workers
from chat_state.runtime.setup import all_setups
from chat_state.runtime.upkeep import sweeps
from chat_state.runtime.upkeep.stores import stores_with_data

_SCHEDULE = {"resume_turns": 15} | dict.fromkeys(sweeps.JOBS, 3600)
# The project's limits for all tasks would cut short a long sweep, or an inline channel's turn.
_periodic = shared_task(ignore_result=True, time_limit=86400, soft_time_limit=86400)


@shared_task(name=RUN_TURN, ignore_result=True)
def run_turn(channel: str, conversation: str, turn_id: str) -> None:
    setup = registry.setup_of(channel)
    if conversation:
        workers.answer_in_task(setup, conversation, turn_id)
    else:
        end_of_round(setup.store, setup.scope)


@_periodic
def resume_turns() -> None:
    sweeps.despite_outages(all_setups(), recovery.resume_by_delivery)


@_periodic
def sweep_actions() -> None:
    _sweep("sweep_actions")


@_periodic
def sweep_transcripts() -> None:
    _sweep("sweep_transcripts")


@_periodic
def cleanup_expired() -> None:
    _sweep("cleanup_expired")


def _sweep(job: str) -> None:
    sweeps.despite_outages(stores_with_data().values(), lambda store: sweeps.sweep(store, job))


def _entries() -> dict[str, dict[str, Any]]:
    return {
        f"{__name__}.{job}": {
            "task": f"{__name__}.{job}",
            "schedule": every,
            # Due at once. Else a beat that is redeployed often, without its file, never sweeps.
            "last_run_at": now() - timedelta(days=2),
            # A tick that no worker took in time is dropped, since the next one does the same work.
            "options": {"expires": max(every, 60)},
        }
        for job, every in (_SCHEDULE if getattr(settings, "CHAT_STATE_BEAT", True) else {}).items()
    }


@beat_init.connect
def _restore_entries(sender: Any, **kwargs: Any) -> None:
    """Put our entries back on beat's schedule when beat starts.

    A project that assigns ``beat_schedule`` after this module is imported has removed them.
    """
    theirs = sender.app.conf.beat_schedule
    sender.scheduler.update_from_dict({k: v for k, v in _entries().items() if k not in theirs})


for _name, _entry in _entries().items():
    current_app.conf.beat_schedule.setdefault(_name, _entry)

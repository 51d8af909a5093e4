"""Celery tasks. ``app.autodiscover_tasks()`` imports this, which puts them on beat's schedule."""

from datetime import timedelta

from celery import current_app, shared_task
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.timezone import now

from chat_state.runtime import registry, sweeps
from chat_state.runtime.delivery.celery import RUN_TURN
from chat_state.runtime.turns import recovery

_SCHEDULE = {"resume_turns": 15} | dict.fromkeys(sweeps.JOBS, 3600)


@shared_task(name=RUN_TURN, ignore_result=True)
def run_turn(channel: str, conversation: str, turn_id: str) -> None:
    if channel not in registry.channels:
        raise ImproperlyConfigured(
            f"This worker knows no channel {channel!r}. Define it in an installed app's bots.py."
        )
    recovery.run_one(registry.channels[channel].setup, conversation, turn_id)


@shared_task(ignore_result=True)
def resume_turns() -> None:
    setups = [channel.setup for channel in registry.channels.values()]
    sweeps.despite_outages(setups, recovery.resume_by_delivery)


@shared_task(ignore_result=True)
def sweep_actions() -> None:
    _sweep("sweep_actions")


@shared_task(ignore_result=True)
def sweep_transcripts() -> None:
    _sweep("sweep_transcripts")


@shared_task(ignore_result=True)
def cleanup_expired() -> None:
    _sweep("cleanup_expired")


def _sweep(job: str) -> None:
    sweeps.despite_outages(registry.all_stores().values(), lambda store: sweeps.sweep(store, job))


# At import, for entries that Celery's own signals add can be lost without a word.
if getattr(settings, "CHAT_STATE_BEAT", True):
    for _job, _every in _SCHEDULE.items():
        _task = f"{__name__}.{_job}"
        # Due at once. A beat that is redeployed often, without its file, would else never sweep.
        _entry = {"task": _task, "schedule": _every, "last_run_at": now() - timedelta(days=2)}
        current_app.conf.beat_schedule.setdefault(_task, _entry)

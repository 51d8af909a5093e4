"""``delivery="tasks"``: Django's task framework, on its default backend."""

import math
from datetime import timedelta
from importlib.util import find_spec
from time import monotonic
from typing import Any

import django
from django.utils import timezone
from django.utils.module_loading import import_string

from chat_state.exceptions import InvalidValue
from chat_state.fields import escape
from chat_state.log import logger
from chat_state.process.short_calls import call_short
from chat_state.runtime.delivery.base import Delivery
from chat_state.runtime.delivery.wakes import Wake
from chat_state.runtime.policy.rules import Rules


def _task() -> Any:
    return import_string("chat_state.django_tasks.run_turn")


class TasksDelivery(Delivery):
    name = "tasks"
    needs_shared_store = True
    needs_auto_resume = True

    def __init__(self, rules: Rules) -> None:
        if not find_spec("django.tasks"):
            raise InvalidValue(
                "delivery='tasks' needs the task framework of Django 6.0 or later, and this is "
                f"Django {django.get_version()}. Upgrade, or use delivery='background'."
            )
        super().__init__(rules)

    def runs_in_caller(self) -> bool:
        """True for the immediate backend, whose tasks would nest each turn in the one before."""
        immediate = import_string("django.tasks.backends.immediate.ImmediateBackend")
        return isinstance(_task().get_backend(), immediate)

    def horizon(self) -> float:
        return math.inf if _task().get_backend().supports_defer else 0

    def wake(self, wake: Wake, at: float) -> None:
        (conversation, turn_id, _), delay = wake, at - monotonic()
        try:
            task = (
                _task().using(run_after=timezone.now() + timedelta(seconds=delay))
                if delay > 0
                else _task()
            )
            # A backend may keep its arguments as PostgreSQL's JSON, which refuses some text.
            arguments = escape(conversation.channel), escape(conversation.key), turn_id
            call_short(task.enqueue, *arguments)
        except Exception as error:
            message = "No task was enqueued for channel %r; its turns wait for resume: %s"
            logger.warning(message, conversation.channel, type(error).__name__)

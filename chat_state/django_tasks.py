"""The task behind ``delivery="tasks"``. It needs Django 6.0 or later."""

from django.tasks import task

from chat_state.fields import unescape
from chat_state.runtime import registry
from chat_state.runtime.engine import workers


@task
def run_turn(channel: str, conversation: str, turn_id: str) -> None:
    workers.answer_in_task(registry.setup_of(unescape(channel)), unescape(conversation), turn_id)

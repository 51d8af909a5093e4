"""``delivery="celery"``. A message names a turn, and carries nothing that could be lost."""

import logging
import os
from concurrent.futures import Future, wait
from importlib.util import find_spec
from time import monotonic
from typing import Any

from chat_state.exceptions import InvalidValue
from chat_state.process.threads import Pool
from chat_state.runtime.config import Rules
from chat_state.runtime.delivery.base import Delivery
from chat_state.stores.records import Turn

logger = logging.getLogger("chat_state")

RUN_TURN = "chat_state.tasks.run_turn"
# Slack waits 3 s for the webhook, and a broker that is down can take a client far longer.
_PATIENCE = 1.0
# Messages still being tried. A process waits for these before it exits, so keep them few.
_MAX_OVERDUE = 16
# After a timeout, this is how long a hung handler may still occupy a prefork child.
_KILL_AFTER = 30
# Beat sends fresh messages all the time, so under a backlog the old ones only lengthen it.
_EXPIRY = 300

_pool = Pool("broker", 4)
_overdue: list[Future[Any]] = []
os.register_at_fork(after_in_child=_overdue.clear)


def _app() -> Any:
    from celery import current_app  # noqa: PLC0415  # Celery is an extra.

    return current_app


class CeleryDelivery(Delivery):
    """Turns run on Celery workers."""

    name = "celery"
    needs_shared_store = True

    def __init__(self, rules: Rules) -> None:
        if not find_spec("celery"):
            raise InvalidValue("delivery='celery' needs Celery: install the 'celery' extra.")
        super().__init__(rules)

    def runs_in_caller(self) -> bool:
        return bool(_app().conf.task_always_eager)

    def wake(self, turn: Turn, at: float) -> None:
        conversation, delay = turn.conversation, max(0, at - monotonic())
        try:
            _publish(
                (conversation.channel, conversation.key, turn.id),
                countdown=delay or None,
                expires=delay + _EXPIRY,
                time_limit=self.rules.turn_timeout + _KILL_AFTER,
            )
        except Exception as error:
            logger.warning(
                "No worker was woken for channel %r; its turns wait for resume_turns: %r",
                conversation.channel,
                error,
            )


def _publish(arguments: tuple[str, ...], **options: Any) -> None:
    _overdue[:] = [publish for publish in _overdue if not publish.done()]
    if len(_overdue) >= _MAX_OVERDUE:
        raise TimeoutError("the broker has not taken the earlier messages")
    # One more try replaces a connection that a restart of the broker has broken.
    options |= {"ignore_result": True, "retry_policy": {"max_retries": 1, "interval_start": 0}}
    publish = _pool.executor.submit(_app().send_task, RUN_TURN, arguments, **options)
    # While the broker is known to be slow, nobody else waits to find that out.
    if not wait([publish], 0 if _overdue else _PATIENCE).done:
        _overdue.append(publish)
        raise TimeoutError("the broker has not taken the message yet")
    publish.result()

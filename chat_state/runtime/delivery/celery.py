"""``delivery="celery"``. A message names a turn, and carries nothing that could be lost."""

import os
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from importlib.util import find_spec
from time import monotonic
from typing import Any

from chat_state.exceptions import InvalidValue
from chat_state.log import logger
from chat_state.process.threads import Pool
from chat_state.process.waiting import wait
from chat_state.runtime.delivery.base import Delivery
from chat_state.runtime.delivery.wakes import Wake
from chat_state.runtime.policy.rules import Rules
from chat_state.stores import StateStore
from chat_state.stores.records import Conversation, Scope

RUN_TURN = "chat_state.tasks.run_turn"
# Slack waits 3 s for the webhook, and a broker that is down can take a client far longer.
_PATIENCE = 1.0
# The most messages that may still be trying to reach the broker. More would only wait behind them.
_MAX_OVERDUE = 16
# After a timeout, this is how long a hung handler may still occupy a prefork child.
_KILL_AFTER = 30
# For a broker that cannot say how long its queue is: when to take a round of wakes for lost.
_ROUND_LOST_AFTER = 300

_pool = Pool("broker", 4)
_overdue: list[Future[Any]] = []
os.register_at_fork(after_in_child=_overdue.clear)


def _app() -> Any:
    from celery import current_app  # noqa: PLC0415  # Celery is an extra.

    return current_app


class CeleryDelivery(Delivery):
    name = "celery"
    needs_shared_store = True

    def __init__(self, rules: Rules) -> None:
        if not find_spec("celery"):
            raise InvalidValue("delivery='celery' needs Celery: install the 'celery' extra.")
        super().__init__(rules)

    def runs_in_caller(self) -> bool:
        return bool(_app().conf.task_always_eager)

    def horizon(self) -> float:
        """Ten minutes.

        Workers hold delayed messages in memory, and brokers take them back within an hour.
        """
        return 600

    def wake(self, wake: Wake, at: float) -> None:
        self._send(wake.conversation.channel, wake.conversation.key, wake.turn_id, at - monotonic())

    def wake_again(self, store: StateStore, scope: Scope, due: Sequence[Conversation]) -> None:
        """Send a round of wakes for these conversations, once the last round has left the broker.

        Otherwise a backlog would grow with every beat. A round ends with an empty message, whose
        arrival shows that the round has left. So does a short queue.
        """
        runs = store.storage.jobs.last_runs(sent := f"round sent {scope.id}", _received(scope))
        sent_at = runs.get(sent, 0)
        if sent_at > runs.get(_received(scope), 0):
            length = _queue_length()
            is_recent = store.now() - sent_at < _ROUND_LOST_AFTER
            if is_recent if length is None else length >= len(due):
                return
        store.storage.jobs.mark(sent)
        super().wake_again(store, scope, due)
        self._send(scope.channel, "", "", 0)

    def _send(self, channel: str, key: str, turn_id: str, delay: float) -> None:
        # Set both limits, or the project's own for all tasks would cut turn_timeout short.
        limit = self.rules.turn_timeout + _KILL_AFTER
        limits = {"time_limit": limit, "soft_time_limit": limit - _KILL_AFTER / 2}
        try:
            _publish((channel, key, turn_id), countdown=delay if delay > 0 else None, **limits)
        except Exception as error:
            logger.warning(
                "No worker was woken for channel %r; its turns wait for resume_turns: %r",
                channel,
                error,
            )


def end_of_round(store: StateStore, scope: Scope) -> None:
    """Record that a worker has received the empty message that ends a round of wakes."""
    store.storage.jobs.mark(_received(scope))


def _received(scope: Scope) -> str:
    return f"round received {scope.id}"


def _queue_length() -> int | None:
    queue = _app().amqp.router.route({}, RUN_TURN)["queue"]
    with _app().connection_for_write() as connection:
        try:
            declared = connection.channel().queue_declare(queue=queue.name, passive=True)
        except Exception as error:
            # On Redis an empty queue does not exist.
            return 0 if "NOT_FOUND" in str(error) else None
    return int(declared.message_count)


def _publish(arguments: tuple[str, ...], **options: Any) -> None:
    _overdue[:] = [publish for publish in _overdue if not publish.done()]
    if len(_overdue) >= _MAX_OVERDUE:
        raise TimeoutError("the broker has not taken the earlier messages")
    # One more try replaces a connection that a restart of the broker has broken.
    options |= {"ignore_result": True, "retry_policy": {"max_retries": 1, "interval_start": 0}}
    publish = _pool.submit(partial(_app().send_task, RUN_TURN, arguments, **options))
    # While the broker is known to be slow, nobody else waits to find that out.
    wait(publish, timeout=0 if _overdue else _PATIENCE)
    if not publish.done():
        _overdue.append(publish)
        raise TimeoutError("the broker has not taken the message yet")
    publish.result()

"""Wakes Celery workers. A message names a turn, and carries nothing that could be lost."""

import logging
import os
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from chat_state.process.threads import Pool
from chat_state.stores.records import Turn

if TYPE_CHECKING:
    from chat_state.runtime.channel import Channel

logger = logging.getLogger("chat_state")

RUN_TURN = "chat_state.tasks.run_turn"
# Slack waits 3 s for the webhook, and a broker that is down can take a client far longer.
_PATIENCE = 1.0
# Messages still being tried. A process waits for these before it exits, so keep them few.
_MAX_OVERDUE = 16
# After a timeout, this is how long a hung handler may still occupy a prefork child.
_KILL_AFTER = 30

_pool = Pool("broker", 4)
_overdue: list[Future[Any]] = []
os.register_at_fork(after_in_child=_overdue.clear)


def _app() -> Any:
    from celery import current_app  # noqa: PLC0415  # Celery is an extra.

    return current_app._get_current_object()  # type: ignore[attr-defined]


def is_eager() -> bool:
    return bool(_app().conf.task_always_eager)


def wake(channel: "Channel", turn: Turn, *, expires: float | None = None) -> None:
    """Never raises and never waits long: ``resume_turns`` makes up for a missing message."""
    _overdue[:] = [publish for publish in _overdue if not publish.done()]
    try:
        if len(_overdue) >= _MAX_OVERDUE:
            raise TimeoutError("the broker has not taken the earlier messages")
        publish = _pool.executor.submit(
            _app().send_task,
            RUN_TURN,
            (channel.name, turn.conversation.key, turn.id),
            ignore_result=True,
            expires=expires,
            time_limit=channel.config.rules.turn_timeout + _KILL_AFTER,
            # One more try replaces a connection that a restart of the broker has broken.
            retry_policy={"max_retries": 1, "interval_start": 0},
        )
        # While the broker is known to be slow, nobody else waits to find that out.
        if not wait([publish], 0 if _overdue else _PATIENCE).done:
            _overdue.append(publish)
            raise TimeoutError("the broker has not taken the message yet")
        publish.result()
    except Exception as error:
        logger.warning(
            "No worker was woken for channel %r; its turns wait for resume_turns: %r",
            channel.name,
            error,
        )

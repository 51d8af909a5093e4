"""Writes a log record for the public signals.

A record names a turn by its id, which is a digest. It leaves out an exception's message,
which often quotes what a user wrote; the failed turn keeps that.
"""

import logging
import traceback
from typing import Any

from django.dispatch import Signal, receiver

from chat_state import signals

logger = logging.getLogger("chat_state")

_EVENTS = {
    signals.turn_started: (logging.DEBUG, "started"),
    signals.turn_finished: (logging.DEBUG, "finished"),
    signals.event_duplicate: (logging.DEBUG, "was delivered again"),
    signals.event_dropped: (logging.INFO, "was dropped: its conversation is busy"),
    signals.event_ignored: (logging.INFO, "was ignored: the turns before it left no subscription"),
    signals.lease_lost: (logging.INFO, "was stopped, or lost its lease"),
}


def log_signal(signal: Signal, channel: str, *, turn_id: str, **kwargs: Any) -> None:
    """Log one of the frequent signals, such as ``turn_started``.

    The sender calls this directly, because a receiver would cost an async turn a thread.
    """
    if signal in _EVENTS:
        level, what = _EVENTS[signal]
        logger.log(level, "Turn %s of channel %r %s", turn_id, channel, what)


@receiver(signals.turn_failed)
def log_failure(sender: Any, turn_id: str, error: BaseException, **kwargs: Any) -> None:
    logger.error(
        "Turn %s of channel %r failed with %s\n%s",
        turn_id,
        sender.name,
        type(error).__name__,
        "".join(traceback.format_tb(error.__traceback__)),
    )


@receiver(signals.turn_retrying)
def log_retry(sender: Any, turn_id: str, error: BaseException, pause: float, **kwargs: Any) -> None:
    message = "Turn %s of channel %r raised %s, and waits to run again (usual pause: %.1f s)"
    logger.warning(message, turn_id, sender.name, type(error).__name__, pause)


@receiver(signals.sweep_finished)
def log_sweep(store: Any, counts: dict[str, int], **kwargs: Any) -> None:
    logger.info("Swept %r: %s", store, counts)

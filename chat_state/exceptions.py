"""The errors that chat_state raises at run time.

Wrong configuration raises Django's ``ImproperlyConfigured`` at start-up.
"""

import math
from datetime import timedelta

_A_YEAR = 365 * 86400.0
MAX_SERVICE = 200


class ChatStateError(Exception):
    """The base class of all errors that chat_state defines."""


class InvalidValue(ChatStateError, ValueError):
    """A key, value, duration or event was refused. Nothing was written."""


class ReplyRefused(InvalidValue):
    """The platform will never take this reply, as when the user has blocked the bot."""


class PlatformUnavailable(ChatStateError):
    """The platform failed, or did not answer. A later attempt may get through."""


class InvalidState(ChatStateError):
    """A thread's state does not fit the channel's state type."""


class StateConflict(ChatStateError):
    """Someone else changed the state between this turn's read and its write."""


class ReplayConflict(StateConflict):
    """A ``StateConflict`` whose read was made by an earlier attempt of the turn.

    Only ``retry(fresh=True)`` can get the turn past it.
    """


class LeaseLost(ChatStateError):
    """The turn's lease, or a held lock, is no longer ours."""


class LockTimeout(ChatStateError):
    """The lock was still held when the wait ran out."""


class QueueFull(ChatStateError):
    """A queue, or a conversation's waiting turns, reached its bound."""


class StoreUnavailable(ChatStateError):
    """The store did not answer. A write may or may not have happened."""


class MissingKey(ChatStateError):
    """Stored content is encrypted, and no key in ``CHAT_STATE_ENCRYPTION_KEYS`` opens it."""


class OverBudget(ChatStateError):
    """A budget forbids the request, so it was not made. The turn fails, and its user is told."""

    def __init__(self, reason: str, reply: str = "") -> None:
        super().__init__(reason)
        self.reply = reply
        """What the user is told."""


class RetryLater(ChatStateError):
    """Raise this in a handler to wait out an outage, without using an attempt.

    ``seconds`` is the minimum pause; by default the turn takes its usual retry pauses. ``service``
    names what is down, so that the turn does not queue behind turns that wait for another service.
    """

    def __init__(
        self, seconds: timedelta | float | None = None, *, service: str | None = None
    ) -> None:
        super().__init__(seconds)
        if service is not None and not (isinstance(service, str) and len(service) <= MAX_SERVICE):
            raise InvalidValue(f"service must be a name of at most {MAX_SERVICE} characters.")
        self.seconds, self.service = None if seconds is None else _pause(seconds), service

    def __str__(self) -> str:
        what = f"Try {self.service} again" if self.service else "Try again"
        return f"{what} later." if self.seconds is None else f"{what} in {self.seconds:g} s."


def _pause(seconds: timedelta | float) -> float:
    try:
        # A Retry-After header is text, and a time that has passed means now.
        pause = seconds.total_seconds() if isinstance(seconds, timedelta) else float(seconds)
    except (TypeError, ValueError):
        pause = math.nan
    if not math.isfinite(pause):
        raise InvalidValue(f"RetryLater takes seconds or a timedelta, not {seconds!r}.")
    return min(max(pause, 0.0), _A_YEAR)

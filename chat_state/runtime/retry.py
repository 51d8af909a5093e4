"""``Retry``: which errors give a turn another attempt, and after how long."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from asgiref.sync import iscoroutinefunction

from chat_state.exceptions import (
    MAX_SERVICE,
    InvalidValue,
    MissingKey,
    OverBudget,
    PlatformUnavailable,
    ReplayConflict,
    RetryLater,
)
from chat_state.stores.arguments import Duration, check_count, options_of, seconds
from chat_state.stores.records import Turn

Errors = type[BaseException] | tuple[type[BaseException], ...]
_FINAL, _OUTAGE, _SERVICE = "_chat_state_is_final", "_chat_state_is_outage", "_chat_state_service"
# After this many tries with no pause, each further try waits for one second.
_MOST_WITHOUT_PAUSE = 10


def _is_errors(on: object) -> bool:
    kinds = on if isinstance(on, tuple) else (on,)
    return all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds)


@dataclass(frozen=True)
class Retry:
    """A turn whose handler raises gets ``attempts`` in all. ``attempts=1`` turns retries off.

    The pause starts at ``delay`` and doubles, give or take a quarter, up to ``max_delay``. ``on``
    is an exception class, a tuple of them, or a function from the error to a bool. An outage
    uses no attempt, and is waited out until the turn has waited for ``patience``.
    """

    attempts: int = 5
    delay: Duration = 2
    max_delay: Duration = 60
    on: Errors | Callable[[Any], bool] = Exception
    patience: Duration = 3600

    def __post_init__(self) -> None:
        with options_of("Retry"):
            check_count(self.attempts, "attempts")
            seconds(self.delay, "delay", allow_zero=True)
            seconds(self.max_delay, "max_delay", allow_zero=True)
            seconds(self.patience, "patience", allow_zero=True)
            is_predicate = callable(self.on) and not isinstance(self.on, type)
            if not (_is_errors(self.on) or is_predicate) or iscoroutinefunction(self.on):
                raise InvalidValue(
                    "on must be an exception class, a tuple of them, or a sync function."
                )


def mark_final(error: BaseException) -> None:
    """Mark the error as one that no further attempt can get past. Its type is unchanged."""
    vars(error)[_FINAL] = True


def is_final(error: BaseException) -> bool:
    return isinstance(error, InvalidValue | OverBudget | ReplayConflict) or _FINAL in vars(error)


def mark_outage(error: BaseException) -> None:
    """Mark the error as coming from a service that is down. Its type is unchanged."""
    vars(error)[_OUTAGE] = True


def is_outage(error: BaseException) -> bool:
    is_marked = _OUTAGE in vars(error)
    return is_marked or isinstance(error, RetryLater | PlatformUnavailable | MissingKey)


@contextmanager
def calling(service: str) -> Iterator[None]:
    """Attribute an error in this block to ``service``, unless an inner block has named another."""
    try:
        yield
    except Exception as error:
        name_service(error, service)
        raise


def name_service(error: BaseException, service: str) -> None:
    vars(error).setdefault(_SERVICE, service[:MAX_SERVICE])


def service_of(error: BaseException) -> str:
    """Return the name of the service that is down, for an outage, or "" if none was named."""
    if isinstance(error, MissingKey):
        return "encryption key"
    return (isinstance(error, RetryLater) and error.service) or vars(error).get(_SERVICE, "")


class Pause(NamedTuple):
    """The pause before a turn's next attempt, in seconds.

    ``least`` and ``longest`` are its bounds for a turn in the wait queue of an outage.
    """

    usual: float
    least: float = 0
    longest: float = 0


# The pause after ``MissingKey``. It applies whatever the channel's Retry says, and the tries never
# run out, because failing the turn would need the key too.
_MISSING_KEY_PAUSE = Pause(2, 2, 3600)


def pause_after(retry: Retry | None, error: BaseException, turn: Turn) -> Pause | None:
    """Return the pause before the next attempt of a turn that has raised, or None for no retry."""
    if isinstance(error, MissingKey):
        return _MISSING_KEY_PAUSE
    if retry is None or retry.attempts == 1 or is_final(error):
        return None
    if not (isinstance(error, RetryLater) or _covers(retry.on, error)):
        return None
    if not is_outage(error):
        is_last = turn.failures + 1 >= retry.attempts
        return None if is_last else Pause(_doubled(retry, turn.failures))
    started_at = turn.started_at or 0
    left = seconds(retry.patience, allow_zero=True) - started_at + (turn.outage_since or started_at)
    if left <= 0:
        return None
    named = error.seconds if isinstance(error, RetryLater) else None
    usual = min(_doubled(retry, turn.outage_tries), left) if named is None else named
    usual = usual or float(turn.outage_tries >= _MOST_WITHOUT_PAUSE)
    least = seconds(retry.delay, allow_zero=True) if named is None else named
    return Pause(usual, least, max(usual, left))


def _doubled(retry: Retry, times: int) -> float:
    first, longest = (seconds(each, allow_zero=True) for each in (retry.delay, retry.max_delay))
    doubled: float = first * 2 ** min(times, 64)
    return min(min(doubled, longest) * random.uniform(0.75, 1.25), longest)


def _covers(on: Any, error: BaseException) -> bool:
    if _is_errors(on):
        return isinstance(error, on)
    # The predicate may raise, as by reading a status code that this error lacks. The turn then
    # keeps the handler's error.
    with suppress(Exception):
        return bool(on(error))
    return False

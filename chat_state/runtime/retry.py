"""``Retry``: which errors give a turn another attempt, and after how long."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from asgiref.sync import iscoroutinefunction

from chat_state.exceptions import InvalidValue, ReplayConflict, RetryLater
from chat_state.stores.arguments import Duration, check_count, options_of, seconds

Errors = type[BaseException] | tuple[type[BaseException], ...]
_FINAL = "_chat_state_is_final"


def _is_errors(on: object) -> bool:
    kinds = on if isinstance(on, tuple) else (on,)
    return all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds)


@dataclass(frozen=True)
class Retry:
    """A turn whose handler raises gets ``attempts`` in all. ``attempts=1`` turns retries off.

    The pause starts at ``delay`` and doubles, give or take a quarter, up to ``max_delay``. ``on``
    is an exception class, a tuple of them, or a function from the error to a bool.
    """

    attempts: int = 5
    delay: Duration = 2
    max_delay: Duration = 60
    on: Errors | Callable[[Any], bool] = Exception

    def __post_init__(self) -> None:
        with options_of("Retry"):
            check_count(self.attempts, "attempts")
            seconds(self.delay, "delay", allow_zero=True)
            seconds(self.max_delay, "max_delay", allow_zero=True)
            is_predicate = callable(self.on) and not isinstance(self.on, type)
            if not (_is_errors(self.on) or is_predicate) or iscoroutinefunction(self.on):
                raise InvalidValue(
                    "on must be an exception class, a tuple of them, or a sync function."
                )


def mark_final(error: BaseException) -> None:
    """Say that no further attempt can get past this error. It keeps its type."""
    vars(error)[_FINAL] = True


def is_final(error: BaseException) -> bool:
    return isinstance(error, InvalidValue | ReplayConflict) or _FINAL in vars(error)


def pause_after(retry: Retry | None, error: BaseException, failures: int) -> float | None:
    """Seconds until the next attempt of a turn that has now raised so often. None for never."""
    if retry is None or failures >= retry.attempts or is_final(error):
        return None
    if isinstance(error, RetryLater):
        return error.seconds
    if not _covers(retry.on, error):
        return None
    first, longest = (seconds(each, allow_zero=True) for each in (retry.delay, retry.max_delay))
    doubled: float = first * 2 ** min(failures - 1, 64)
    return min(min(doubled, longest) * random.uniform(0.75, 1.25), longest)


def _covers(on: Any, error: BaseException) -> bool:
    if _is_errors(on):
        return isinstance(error, on)
    # Such as by reading a status code that this error lacks. The turn keeps the handler's error.
    with suppress(Exception):
        return bool(on(error))
    return False

"""The checks that every store applies to its arguments."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeAlias

from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import InvalidValue

Duration: TypeAlias = timedelta | float

MAX_KEY_LENGTH = 4096
# Far enough for "never", near enough for Redis's expiry and for datetime.
MAX_SECONDS = 1000 * 365 * 86400
# No list is this long, and the sum of two is still exact in SQL and in Lua.
MAX_COUNT = 2**40


def check_key(key: object, name: str = "A key") -> str:
    if not isinstance(key, str):
        raise InvalidValue(f"{name} must be a string, not {type(key).__name__}.")
    if not 0 < len(key) <= MAX_KEY_LENGTH:
        raise InvalidValue(f"{name} must have 1 to {MAX_KEY_LENGTH} characters, not {len(key)}.")
    # A str-based Enum formats as its name, but equals its value.
    return str.__str__(key)


def seconds(duration: object, name: str = "ttl", *, allow_zero: bool = False) -> float:
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, int | float):
        raise InvalidValue(f"{name} must be a timedelta or seconds, not {type(duration).__name__}.")
    if not 0 <= duration <= MAX_SECONDS or (duration == 0 and not allow_zero):
        least = "zero or more" if allow_zero else "more than zero"
        raise InvalidValue(f"{name} must be {least} and at most 1,000 years, not {duration} s.")
    return float(duration)


def optional_seconds(duration: object, name: str = "ttl") -> float | None:
    return None if duration is None else seconds(duration, name)


def check_count(count: object, name: str, *, least: int = 1) -> int:
    if isinstance(count, bool) or not isinstance(count, int) or count < least:
        raise InvalidValue(f"{name} must be a whole number of at least {least}, not {count!r}.")
    return min(count, MAX_COUNT)


def optional_count(count: object, name: str, *, least: int = 1) -> int | None:
    return None if count is None else check_count(count, name, least=least)


def check_index(index: object, name: str) -> int:
    if not isinstance(index, int):
        raise InvalidValue(f"{name} must be a whole number, not {type(index).__name__}.")
    return max(-MAX_COUNT, min(int(index), MAX_COUNT))


@contextmanager
def options_of(owner: str) -> Iterator[None]:
    """Turn a refused argument into the configuration error that it is here."""
    try:
        yield
    except InvalidValue as error:
        raise ImproperlyConfigured(f"{owner}: {error}") from None

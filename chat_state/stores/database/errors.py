"""What a driver's error means to us."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import DataError, Error, IntegrityError, NotSupportedError, ProgrammingError

from chat_state.exceptions import StoreUnavailable

# PostgreSQL's states, then MySQL's numbers.
_LOST_RACE = {"40001", "40P01", 1020, 1213}
_NO_TABLE = {"42P01", 1146}


def _code(error: Error) -> object:
    cause = error.__cause__
    state = getattr(getattr(cause, "diag", None), "sqlstate", None)
    return state or (error.args[0] if error.args else None)


def lost_race(error: Error) -> bool:
    """Whether the same work can succeed if it starts again."""
    return (
        isinstance(error, IntegrityError)
        or _code(error) in _LOST_RACE
        # Threads that share one in-memory SQLite database get this instead of waiting.
        or "database table is locked" in str(error)
    )


def unavailable(error: Error, alias: str) -> StoreUnavailable | None:
    """The outage that this error stands for. None if it is a fault in the query."""
    if _code(error) in _NO_TABLE or "no such table" in str(error):
        option = "" if alias == "default" else f" --database {alias}"
        return StoreUnavailable(
            f"The database {alias!r} lacks chat_state's tables. "
            f"Run `python manage.py migrate{option}`."
        )
    if isinstance(error, ProgrammingError | DataError | NotSupportedError):
        return None
    return StoreUnavailable(f"The database {alias!r} is unavailable: {error}")


@contextmanager
def as_outage(alias: str) -> Iterator[None]:
    """Raise ``StoreUnavailable`` in place of an error that stands for one."""
    try:
        yield
    except Error as error:
        if outage := unavailable(error, alias):
            raise outage from error
        raise

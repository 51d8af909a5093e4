"""What a driver's error means to us."""

from django.db import DataError, Error, IntegrityError, NotSupportedError, ProgrammingError

from chat_state.exceptions import StoreUnavailable

# PostgreSQL's states, then MySQL's numbers.
_DEADLOCK = {"40001", "40P01", 1020, 1213}
_KEY_TAKEN = {"23505", "23503", "23502", 1062, 1451}  # For 23502, see ``WholeWrite._number_in``.
_NO_TABLE = {"42P01", 1146}


def code_of(error: Error) -> object:
    """PostgreSQL's state, or MySQL's number."""
    cause = error.__cause__
    state = getattr(getattr(cause, "diag", None), "sqlstate", None)
    return state or (error.args[0] if error.args else None)


def tries_worth(error: Error) -> int:
    """How often to run work that ends with this error. Each lost race is a rival's success."""
    # Threads that share one in-memory SQLite database get the first instead of waiting.
    is_lost_race = "database table is locked" in str(error) or "UNIQUE constraint" in str(error)
    return 50 if is_lost_race or code_of(error) in _DEADLOCK | _KEY_TAKEN else 1


def unavailable(error: Error, alias: str) -> StoreUnavailable | None:
    """The outage that this error stands for. None if it is a fault in the query or the schema."""
    if code_of(error) in _NO_TABLE or "no such table" in str(error):
        option = "" if alias == "default" else f" --database {alias}"
        return StoreUnavailable(
            f"The database {alias!r} lacks chat_state's tables. "
            f"Run `python manage.py migrate{option}`."
        )
    if isinstance(error, ProgrammingError | DataError | NotSupportedError | IntegrityError):
        return None
    return StoreUnavailable(f"The database {alias!r} is unavailable: {error}")

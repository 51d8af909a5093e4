"""Tells the errors that may pass from those that cannot."""

from contextlib import suppress

from django.db import InterfaceError, OperationalError

from chat_state.exceptions import InvalidValue, LeaseLost, RetryLater, StoreUnavailable
from chat_state.runtime import retry

_STORE_ERRORS = (LeaseLost, StoreUnavailable, InterfaceError, OperationalError)
CUT_SHORT = "The model's stream ended before its response did."
_REFUSALS = (400, 413, 422)
_MAY_PASS = (408, 409, 429)
_NO_ANSWER = {"ConnectionError", "TimeoutError", "APIConnectionError", "TransportError"}


class CannotReplay(InvalidValue):
    """The agent does something that a rerun could repeat, or could not give back."""


def _statuses(error: BaseException) -> list[int]:
    """Of a model and its fallbacks. It is 0 for an error that has none."""
    if isinstance(error, BaseExceptionGroup):
        return [status for each in error.exceptions for status in _statuses(each)]
    status = getattr(error, "status_code", 0)
    return [status if isinstance(status, int) else 0]


def is_busy(error: BaseException) -> bool:
    return any(status in _MAY_PASS or status >= 500 for status in _statuses(error))


def is_unreachable(error: BaseException | None) -> bool:
    """Whether it came of a failed connection, for which each HTTP client has its own classes."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_unreachable, error.exceptions))
    names = {kind.__name__ for kind in type(error).__mro__}
    return error is not None and (bool(names & _NO_ANSWER) or is_unreachable(error.__cause__))


def is_outage(error: BaseException) -> bool:
    """Whether a tool's error must reach the turn, and not be shown to the model."""
    return retry.is_outage(error) or isinstance(error, _STORE_ERRORS) or is_busy(error)


def is_rejection(error: BaseException) -> bool:
    """Whether the same request will always get this answer."""
    return all(400 <= status < 500 for status in _statuses(error)) and not is_busy(error)


def is_refusal(error: BaseException) -> bool:
    """The same, where the cause is what the request holds."""
    return is_rejection(error) and any(status in _REFUSALS for status in _statuses(error))


def named_pause(error: BaseException) -> RetryLater | None:
    """If a busy provider has said when to come back."""
    headers = getattr(getattr(error, "response", None), "headers", {})
    seconds = getattr(error, "retry_after", None) or headers.get("retry-after")
    with suppress(InvalidValue):
        if seconds and is_busy(error):
            return RetryLater(seconds, service=retry.service_of(error))
    return None

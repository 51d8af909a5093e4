"""The errors that get special handling in an agent's run."""

from django.db import InterfaceError, OperationalError

from chat_state.exceptions import InvalidValue, LeaseLost, OverBudget, StoreUnavailable
from chat_state.runtime import causes, retry


class CannotReplay(InvalidValue):
    """The agent does something that a rerun could repeat, or could not give back."""


class CutShort(ConnectionError):
    """A model's stream has ended before its response did."""

    def __init__(self) -> None:
        super().__init__("The model's stream ended before its response did.")


_OURS = (CannotReplay, OverBudget, LeaseLost, StoreUnavailable, InterfaceError, OperationalError)


def must_reach_the_turn(error: BaseException) -> bool:
    """Whether a tool's error, such as an outage, must be raised and not shown to the model."""
    is_busy = causes.cause_in_a_tool(error) == "busy"
    return is_busy or retry.is_outage(error) or isinstance(error, _OURS)

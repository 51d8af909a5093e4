"""The context variables that a turn does not inherit from the code that dispatched its event."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_variables: list[ContextVar[Any]] = []


def keep_from_inner_turns(*variables: ContextVar[Any]) -> None:
    """Have these variables be None in each handler, whatever its caller has set them to.

    With inline delivery, an event that a tool dispatches is handled in that tool's context. A
    variable that names the tool's run would mix one user's words and costs into another's.
    """
    _variables.extend(variables)


@contextmanager
def cleared() -> Iterator[None]:
    """Set the variables to None for a block, which may be in the caller's own context."""
    inherited = {variable: value for variable in _variables if (value := variable.get(None))}
    for variable in inherited:
        variable.set(None)
    try:
        yield
    finally:
        for variable, value in inherited.items():
            variable.set(value)

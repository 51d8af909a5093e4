"""The context variables that a turn does not inherit from the code that dispatched its event."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_groups: list[tuple[ContextVar[Any], ...]] = []


def keep_from_inner_turns(variable: ContextVar[Any], *more: ContextVar[Any]) -> None:
    """Have these variables be None in a turn that is dispatched while the first has a value.

    With inline delivery, an event that a tool dispatches is handled in that tool's context. A
    variable that names the tool's run would mix one user's words and costs into another's.
    """
    _groups.append((variable, *more))


@contextmanager
def cleared() -> Iterator[None]:
    """Set the variables to None for a block, which may be in the caller's own context."""
    inherited = {each: each.get(None) for group in _groups if group[0].get(None) for each in group}
    for variable in inherited:
        variable.set(None)
    try:
        yield
    finally:
        for variable, value in inherited.items():
            variable.set(value)

"""Gives each turn an agent of its own."""

from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction

from chat_state.exceptions import InvalidValue
from chat_state.runtime.config import check_callable


def agent_factory(agent: Any) -> Callable[[str], Any] | None:
    if agent is None:
        return None
    clone = None if isinstance(agent, type) else getattr(agent, "clone", None)
    maker = clone or agent
    if not callable(maker) or iscoroutinefunction(maker):
        raise InvalidValue(
            "agent must be a sync factory that takes the conversation, or have a sync clone() "
            "method: turns that shared one instance would see each other's messages."
        )
    if clone:
        check_callable(clone, "agent.clone")
        return lambda conversation: clone()
    check_callable(agent, "agent", "conversation")
    return maker  # type: ignore[no-any-return]

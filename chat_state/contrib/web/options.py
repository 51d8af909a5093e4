"""What ``web.urls`` was given, checked."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from django.http import HttpRequest

from chat_state import Channel
from chat_state.exceptions import InvalidValue
from chat_state.runtime.events.handlers import check_callable

Identify = Callable[[HttpRequest], object]


class Options(NamedTuple):
    channel: Channel[Any]
    identify: Identify
    show_tools: Collection[str] | bool
    show_reasoning: bool
    rate: int | None

    def checked(self) -> "Options":
        check_callable(self.identify, "identify", "request")
        if not isinstance(self.show_reasoning, bool):
            raise InvalidValue(
                f"show_reasoning must be True or False, not {self.show_reasoning!r}."
            )
        if self.rate is not None and (type(self.rate) is not int or self.rate < 1):
            raise InvalidValue(
                "rate must be a whole number of messages a minute, at least 1, or None for any "
                f"number. It is {self.rate!r}."
            )
        return self._replace(show_tools=_tool_names(self.show_tools))

    def actor(self, request: HttpRequest) -> object:
        """None if nobody is signed in."""
        actor = self.identify(request)
        return None if actor == "" else actor

    def shows_tool(self, name: str) -> bool:
        return self.show_tools if isinstance(self.show_tools, bool) else name in self.show_tools


def _tool_names(given: object) -> Collection[str] | bool:
    if isinstance(given, bool):
        return given
    if isinstance(given, str):
        raise InvalidValue(f"show_tools takes a list of names. Write show_tools=[{given!r}].")
    if not (isinstance(given, Collection) and all(isinstance(name, str) for name in given)):
        raise InvalidValue(f"show_tools must be a list of tools' names, or True, not {given!r}.")
    return frozenset(given)

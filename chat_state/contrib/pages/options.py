"""What ``web.urls`` was given, checked."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from asgiref.sync import iscoroutinefunction
from django.http import HttpRequest

from chat_state import Channel
from chat_state.exceptions import InvalidValue
from chat_state.runtime.events.handlers import check_callable
from chat_state.stores.arguments import options_of
from chat_state.stores.codec import encode

Identify = Callable[[HttpRequest], object]
MakeContext = Callable[[HttpRequest, dict[str, Any]], object]


class Options(NamedTuple):
    """The arguments of ``web.urls``."""

    channel: Channel[Any]
    identify: Identify
    context: MakeContext | None
    show_tools: Collection[str] | bool
    show_reasoning: bool
    rate: int | None

    def checked(self) -> "Options":
        check_callable(self.identify, "identify", "request")
        if self.context is not None:
            check_callable(self.context, "context", "request", "sent")
            if iscoroutinefunction(self.context):
                raise InvalidValue("context must be a sync function. It may use the ORM.")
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
        """Return the request's actor, or None if nobody is signed in."""
        actor = self.identify(request)
        return None if actor == "" else actor

    def context_for(self, request: HttpRequest, sent: dict[str, Any]) -> object:
        """Return a message's ``thread.context``. ``sent`` has the client's own fields."""
        if self.context is None:
            return None
        encode(sent)  # So that what is wrong with it is the client's error, and not the site's.
        context = self.context(request, sent)
        with options_of("What web.urls(context=) returned"):
            encode(context)
        return context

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

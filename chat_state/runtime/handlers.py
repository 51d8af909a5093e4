"""A channel's handlers, and which of them an event goes to."""

from collections.abc import Callable
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import ChatStateError
from chat_state.runtime.config import check_callable, options_of
from chat_state.runtime.events import Action, Message

Handler = Callable[..., Any]


class Handlers:
    """The functions that a channel's decorators registered."""

    def __init__(self, channel: str) -> None:
        self._channel = channel
        self._by_decorator: dict[str, Handler] = {}

    def add(self, decorator: str, handler: Handler) -> None:
        """Register the one handler of this decorator."""
        with options_of(f"Channel {self._channel!r}"):
            check_callable(handler, f"The {decorator} handler", "thread", "event")
        if self._by_decorator.setdefault(decorator, handler) is not handler:
            raise ImproperlyConfigured(f"Channel {self._channel!r} has two {decorator} handlers.")

    def takes(self, message: Message) -> bool:
        """Whether any handler is for this message."""
        return any(name in self._by_decorator for name in _decorators(message))

    def find(self, subject: Message | Action) -> Handler:
        """The handler for this message or action."""
        names = _decorators(subject)
        for name in names:
            if name in self._by_decorator:
                return self._by_decorator[name]
        raise ChatStateError(
            f"Channel {self._channel!r} has no {names[-1]} handler. Add one, then retry this turn."
        )


def action_decorator(name: str) -> str:
    return f"on_action({name!r})"


def _decorators(subject: Message | Action) -> tuple[str, ...]:
    if isinstance(subject, Action):
        return (action_decorator(subject.name),)
    return ("on_mention", "on_message") if subject.is_mention else ("on_message",)

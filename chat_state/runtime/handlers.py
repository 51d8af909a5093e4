"""A channel's handlers, and which of them an event goes to."""

from collections.abc import Callable
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import ChatStateError
from chat_state.runtime.config import check_callable
from chat_state.runtime.events import Action, FailedTurn, Message, Timer
from chat_state.runtime.payloads import Subject
from chat_state.stores.arguments import options_of

Handler = Callable[..., Any]


class Handlers:
    """The functions that a channel's decorators registered."""

    def __init__(self, channel: str) -> None:
        self._channel = channel
        self._by_decorator: dict[str, Handler] = {}
        self.on_decision: dict[str, Handler] = {}
        """By platform: called with the thread, before the handler of a decided approval."""

    def add(self, decorator: str, handler: Handler) -> None:
        """Register the one handler of this decorator."""
        with options_of(f"Channel {self._channel!r}"):
            check_callable(handler, f"The {decorator} handler", "thread", "event")
        if self._by_decorator.setdefault(decorator, handler) is not handler:
            raise ImproperlyConfigured(f"Channel {self._channel!r} has two {decorator} handlers.")

    def takes(self, message: Message) -> bool:
        """Whether any handler is for this message."""
        return any(name in self._by_decorator for name in _decorators(message))

    @property
    def takes_failures(self) -> bool:
        """Whether there is an ``on_failure`` handler."""
        return "on_failure" in self._by_decorator

    def hook_for(self, subject: Subject) -> Handler | None:
        """What a platform module does before this subject's handler."""
        decision = decision_in(subject)
        return self.on_decision.get(decision.click.platform) if decision else None

    def find(self, subject: Subject) -> Handler:
        """The handler for this subject."""
        names = _decorators(subject)
        for name in names:
            if name in self._by_decorator:
                return self._by_decorator[name]
        raise ChatStateError(
            f"Channel {self._channel!r} has no {names[-1]} handler. Add one, then retry this turn."
        )


def decision_in(subject: object) -> Action | None:
    """The subject, if it is an approval that was decided or has timed out."""
    if isinstance(subject, Action) and (subject.choice is not None or subject.timed_out):
        return subject
    return None


def named(decorator: str, name: str) -> str:
    """How a decorator that takes a name is written."""
    return f"{decorator}({name!r})"


def _decorators(subject: Subject) -> tuple[str, ...]:
    if isinstance(subject, FailedTurn):
        return ("on_failure",)
    if isinstance(subject, Action | Timer):
        return (named("on_action" if isinstance(subject, Action) else "on_timer", subject.name),)
    has_mention = any(message.is_mention for message in (*subject.earlier, subject))
    return ("on_mention", "on_message") if has_mention else ("on_message",)

"""A channel's handlers, by the decorators that registered them."""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import ChatStateError, InvalidValue
from chat_state.stores.arguments import options_of

Handler = Callable[..., Any]
STAFF_REPLY = "a reply from staff"
_BUILT_IN: dict[str, Handler] = {STAFF_REPLY: lambda thread, notice: thread.reply(**notice.data)}


class Handlers:
    """A channel's handlers by decorator. A payload's ``handler_names`` say which one it runs."""

    def __init__(self, channel: str) -> None:
        self._channel = channel
        self._by_decorator = dict(_BUILT_IN)
        self.are_all_async = False

    def add(self, decorator: str, handler: Handler) -> None:
        with options_of(f"Channel {self._channel!r}"):
            check_callable(handler, f"The {decorator} handler", "thread", "event")
        if self._by_decorator.setdefault(decorator, handler) is not handler:
            raise ImproperlyConfigured(f"Channel {self._channel!r} has two {decorator} handlers.")
        own = (each for name, each in self._by_decorator.items() if name not in _BUILT_IN)
        self.are_all_async = all(map(iscoroutinefunction, own))

    def has(self, names: Sequence[str]) -> bool:
        return not self._by_decorator.keys().isdisjoint(names)

    def is_async(self, names: Sequence[str]) -> bool:
        return self.has(names) and iscoroutinefunction(self.find(names))

    def find(self, names: Sequence[str]) -> Handler:
        for name in names:
            if name in self._by_decorator:
                return self._by_decorator[name]
        raise ChatStateError(
            f"Channel {self._channel!r} has no {names[-1]} handler. Add one, then retry this turn."
        )


def named(decorator: str, name: str) -> str:
    """Return the key of a decorator that takes a name, such as ``on_action('pay')``."""
    return f"{decorator}({name!r})"


def check_callable(fn: Any, name: str, *parameters: str) -> None:
    try:
        signature(fn).bind(*parameters)
    except TypeError:
        raise InvalidValue(f"{name} must be callable with ({', '.join(parameters)}).") from None
    except ValueError:
        pass  # Some built-in callables publish no signature.

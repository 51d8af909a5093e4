"""Timers: what ``thread.schedule`` leaves for later."""

from dataclasses import dataclass
from typing import Any

from django.utils.translation import gettext

from chat_state.runtime.events.handlers import named
from chat_state.runtime.events.payload import Payload


@dataclass(frozen=True, kw_only=True)
class Timer:
    """A timer's event: the arguments of ``thread.schedule``, and the actor whose turn called it."""

    name: str
    data: Any
    key: str | None
    conversation: str
    actor: str | None
    platform: str


@dataclass(kw_only=True)
class TimerPayload(Payload):
    """A timer as its turn keeps it. The turn belongs to the user whose turn set the timer."""

    kind, marker, event_class, is_dispatched = "timer", "is_timer", Timer, False
    is_from_the_site = can_be_cancelled = can_be_forced_out = True

    @property
    def handler_names(self) -> tuple[str, ...]:
        return (named("on_timer", self.event.name),)

    def describe(self) -> str:
        key = f" ({self.event.key})" if self.event.key else ""
        return gettext("Timer: %(name)s") % {"name": self.event.name + key}

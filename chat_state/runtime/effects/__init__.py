"""Every call on a thread that writes is an effect. ``base`` has the rule for them all."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from chat_state.runtime.effects.actions import Actions, Revocations
from chat_state.runtime.effects.base import Context, Effect
from chat_state.runtime.effects.chats import StaffRequests, Titles
from chat_state.runtime.effects.entries import Entries
from chat_state.runtime.effects.replacements import Replacements
from chat_state.runtime.effects.showing import Showing
from chat_state.runtime.effects.spending import Spending
from chat_state.runtime.effects.state import State, Subscription
from chat_state.runtime.effects.steps import Steps
from chat_state.runtime.effects.timeouts import Timeouts
from chat_state.runtime.effects.timers import Timers
from chat_state.runtime.events.payload import Payload

T = TypeVar("T")


class OnFirstUse(Generic[T]):
    """As ``cached_property``, but two threads that come at once get the same value."""

    def __init__(self, build: Callable[[Any], T]) -> None:
        self._build = build

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> T:
        if instance is None:
            return cast(T, self)
        built: T = vars(instance).setdefault(self._name, self._build(instance))
        return built


class Effects:
    """The writes that one ``Thread`` can make. Most turns use only a few kinds."""

    context: Context
    state = OnFirstUse(lambda self: State(self.context))
    subscription = OnFirstUse(lambda self: Subscription(self.context))
    timers = OnFirstUse(lambda self: Timers(self.context))
    titles = OnFirstUse(lambda self: Titles(self.context))
    staff = OnFirstUse(lambda self: StaffRequests(self.context))
    actions: "OnFirstUse[Actions]" = OnFirstUse(lambda self: Actions(self.context))
    revocations = OnFirstUse(lambda self: Revocations(self.context))
    timeouts = OnFirstUse(lambda self: Timeouts(self.context, self.actions))
    replacements = OnFirstUse(lambda self: Replacements(self.context))
    spending = OnFirstUse(lambda self: Spending(self.context))

    def __init__(self, context: Context, payload: Payload | None = None) -> None:
        self.context, self.log, self.payload = context, context.log, payload
        self.entries = Entries(context, payload)
        self._by_kind: dict[str, Effect[Any]] = {}
        """The effect for each ``step_kind``. It is filled only if earlier attempts left records."""
        if self.log.earlier:
            writes = (
                self.state,
                self.subscription,
                self.entries,
                self.timers,
                self.titles,
                self.staff,
            )
            writes_of_actions = (self.actions, self.revocations, self.timeouts, self.replacements)
            self._by_kind = {effect.kind: effect for effect in (*writes, *writes_of_actions)}
        self.showing = Showing(self.log)
        self.steps = Steps(context, self._by_kind, self.showing)

    def undo_abandoned(self) -> None:
        """Undo the calls that only earlier attempts made, newest first.

        Call this after the handler has returned, while the lease is still held.
        """
        for record in reversed(list(self.log.unreached.values())):
            if effect := self._by_kind.get(record["step_kind"]):
                effect.undo(record)

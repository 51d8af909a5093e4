"""Every call on a thread that writes is an effect. ``base`` has the rule for them all."""

from chat_state.runtime.effects.actions import Actions, Revocations
from chat_state.runtime.effects.base import Context
from chat_state.runtime.effects.entries import Entries
from chat_state.runtime.effects.replacements import Replacements
from chat_state.runtime.effects.state import State, Subscription
from chat_state.runtime.effects.steps import Steps
from chat_state.runtime.effects.timeouts import Timeouts
from chat_state.runtime.effects.timers import Timers
from chat_state.runtime.events.payload import Payload


class Effects:
    """Those of one thread."""

    def __init__(self, context: Context, payload: Payload | None = None) -> None:
        self.context, self.log, self.payload = context, context.log, payload
        self.state, self.subscription = State(context), Subscription(context)
        # Someone whom ``identify_user`` gave no user leaves no entry. The site's own turns do.
        needs_user = bool(payload and (payload.event.actor or not payload.is_from_the_site))
        self.entries, self.timers = Entries(context, needs_user=needs_user), Timers(context)
        self.actions, self.revocations = Actions(context), Revocations(context)
        self.timeouts, self.replacements = Timeouts(context, self.actions), Replacements(context)
        writes = (self.state, self.subscription, self.entries, self.timers)
        writes_of_actions = (self.actions, self.revocations, self.timeouts, self.replacements)
        self._by_kind = {effect.kind: effect for effect in (*writes, *writes_of_actions)}
        self.steps = Steps(context, self._by_kind)

    def undo_abandoned(self) -> None:
        """The handler has returned, and the lease is still held."""
        for record in reversed(list(self.log.unreached.values())):
            if effect := self._by_kind.get(record["step_kind"]):
                effect.undo(record)

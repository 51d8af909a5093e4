"""A running turn's hold on its place: renewed by the heartbeat, checked by every write."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from chat_state.exceptions import LeaseLost, StoreUnavailable
from chat_state.process.heartbeat import heartbeat
from chat_state.runtime.config import Rules
from chat_state.stores import StateStore
from chat_state.stores.records import Fence, Step, Turn, TurnContents
from chat_state.stores.renewing_lock import renewal_delay
from chat_state.stores.storage import lease_lost

T = TypeVar("T")

# An async handler is timed out by its own caller, which then goes on with the conversation on
# the same event loop. The heartbeat steps in this much later, for handlers that block.
_GRACE = 0.25


def lease_length(store: StateStore, rules: Rules) -> float:
    """Where nothing can renew a lease, as in a test case, it lasts as long as a turn may."""
    return rules.lock_ttl if store.can_renew() else rules.lock_ttl + rules.turn_timeout


class Lease:
    """One attempt's right to write."""

    def __init__(self, store: StateStore, rules: Rules, turn: Turn) -> None:
        self._store, self._rules = store, rules
        self.turn, self._fence = turn, Fence(turn.id, turn.owner)
        self._length = lease_length(store, rules)
        self._deadline = monotonic() + rules.turn_timeout
        self._on_timeout: Callable[[], object] | None = None
        self.refused = False
        """Whether a write was refused. The turn is then incomplete, whatever its handler says."""

    def keep(self, on_timeout: Callable[[], object]) -> None:
        """Have the heartbeat renew it, and call ``on_timeout`` in a new thread at the limit."""
        self._on_timeout = on_timeout
        if self._length == self._rules.lock_ttl:
            heartbeat.start(self._beat, self._next(renewal_delay(self._length)))

    def stop(self) -> None:
        """Stop renewing."""
        heartbeat.stop(self._beat)

    def time_left(self) -> float:
        """Seconds until ``turn_timeout``."""
        return self._deadline - monotonic()

    def timeout_error(self) -> LeaseLost:
        """The error of a turn that has outrun it."""
        return LeaseLost(
            f"Turn {self._fence.turn_id} timed out: it ran for longer than turn_timeout "
            f"({self._rules.turn_timeout:g} s), and was fenced off."
        )

    def write(self, operation: Callable[[Fence], T], step: Step | None = None) -> T:
        """Call a storage method with this lease's fence."""
        try:
            if self.time_left() <= 0:
                raise self.timeout_error()
            return operation(self._fence._replace(step=step) if step else self._fence)
        except LeaseLost:
            self.refused = True
            raise

    def renew(self) -> None:
        """Extend the lease now, or raise ``LeaseLost``."""
        self.write(self.extend)

    def extend(self, fence: Fence | None) -> None:
        """The write that does nothing else, for ``write`` to record a step with."""
        self._store.storage.turns.renew(fence or self._fence, self._length)

    def contents(self) -> TurnContents:
        """The turn's payload and steps, as they are stored now."""
        if contents := self._store.storage.turns.contents(self.turn.id):
            return contents
        raise lease_lost(self._fence)

    def _beat(self) -> float | None:
        if self.time_left() + _GRACE <= 0:
            threading.Thread(
                target=self._on_timeout, name="chat_state-timeout", daemon=True
            ).start()
            return None
        try:
            self.extend(self._fence)
        except LeaseLost:
            return None
        except StoreUnavailable:
            return self._next(renewal_delay(self._length, failed=True))
        return self._next(renewal_delay(self._length))

    def _next(self, delay: float) -> float:
        return min(delay, self.time_left() + _GRACE)

"""``Lease``: one attempt's right to write, through which it calls the store."""

import math
from collections.abc import Callable
from time import monotonic
from typing import TypeVar
from weakref import WeakValueDictionary

from chat_state.exceptions import LeaseLost, StoreUnavailable
from chat_state.process.time_limit import TimeLimit
from chat_state.runtime.setup import Setup
from chat_state.stores.chat.fences import StepRecorded, lease_lost
from chat_state.stores.outages import retry_on_outage
from chat_state.stores.records import Chunk, Fence, Step, Turn, TurnContents

T = TypeVar("T")

# The seconds for which a store call is retried: enough for most restarts and failovers. After that
# the turn is released, to run again.
PATIENCE = 5.0
# A write that succeeded within this many seconds proves the lease as well as a check would, since a
# check takes about as long.
_CONFIRMED_FOR = 0.005


# This process's leases by owner, so that a turn which is ended here is told at once.
_held: WeakValueDictionary[str, "Lease"] = WeakValueDictionary()


def tell_holder(owner: str) -> None:
    """Tell the holder of an ended lease to stop, if it is in this process.

    A holder in another process finds out at its next renewal.
    """
    if lease := _held.get(owner):
        lease.stop()


def lease_length(setup: Setup) -> float:
    """Return the seconds that a lease lasts.

    Where nothing can renew a lease, as in a test case, it lasts as long as a turn may.
    """
    rules = setup.rules
    return rules.lock_ttl if setup.store.can_renew() else rules.lock_ttl + rules.turn_timeout


class Lease(TimeLimit):
    """An attempt's right to write. Each write checks it. It is ``stopped`` if the turn is lost."""

    def __init__(self, setup: Setup, turn: Turn) -> None:
        self.turn, self.fence = turn, Fence(turn.id, turn.owner)
        self.length = lease_length(setup)
        self.needs_renewal = self.length == setup.rules.lock_ttl
        super().__init__(setup.rules.turn_timeout, watch=self.needs_renewal)
        self.refused = False
        """Whether a write was refused. The turn is then incomplete, whatever its handler says."""
        self.outage: StoreUnavailable | None = None
        """The error of a call that we gave up on. That too leaves the turn incomplete."""
        self.saw_outage = False
        """Whether the store has failed us since the last renewal."""
        self.storage, self._confirmed_at = setup.storage, -math.inf
        self._made_at = monotonic()
        _held[turn.owner] = self

    def now(self) -> float:
        """An estimate of the store's time, with no read."""
        return (self.turn.started_at or 0) + monotonic() - self._made_at

    def timeout_error(self) -> LeaseLost:
        return LeaseLost(
            f"Turn {self.turn.public_id} timed out: it ran for longer than turn_timeout "
            f"({self.seconds:g} s), and was fenced off."
        )

    def call(self, call: Callable[[], T], on: type[StoreUnavailable] = StoreUnavailable) -> T:
        """Make a store call that is safe to repeat, through a lost connection or a short outage."""
        try:
            return retry_on_outage(call, PATIENCE, on, self._note_outage)
        except on as error:
            self.outage = error
            raise

    def _note_outage(self) -> None:
        self.saw_outage = True

    def fenced(self, operation: Callable[[Fence], T], step: Step | Chunk | None = None) -> T:
        """Call a storage method with this lease's fence, once."""
        try:
            if self.time_left() <= 0:
                raise self.timeout_error()
            result = operation(Fence(self.turn.id, self.turn.owner, step) if step else self.fence)
            self._confirmed_at = monotonic() if step and result is not False else self._confirmed_at
            return result
        except LeaseLost:
            self.refused = True
            self.stop()
            raise

    def write(self, operation: Callable[[Fence], T], step: Step | Chunk | None = None) -> T | bool:
        """Call a storage method with the fence, retrying through a short outage.

        Returns True if ``step`` is recorded already, which shows that an earlier try committed.
        """
        try:
            return self.call(lambda: self.fenced(operation, step))
        except StepRecorded:
            # That try may have been in a batch that was lost before its flush. This commit flushes.
            self.call(lambda: self.fenced(self.renew))
            return True

    def confirm(self) -> None:
        """Raise ``LeaseLost`` unless the lease is live, and renew one that is half gone."""

        def check(fence: Fence) -> None:
            if self.storage.turns.time_left([fence]).get(fence, 0) < self.length / 2:
                self.renew(fence)

        if self.stopped.done() or monotonic() - self._confirmed_at > _CONFIRMED_FOR:
            self.write(check)

    def contents(self) -> TurnContents:
        if contents := self.call(lambda: self.storage.turns.contents(self.turn.id)):
            return contents
        raise lease_lost(self.fence)

    def renew(self, fence: Fence) -> None:
        self.storage.turns.renew(fence, self.length)

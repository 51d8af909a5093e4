"""One attempt's right to write, and its way to the store."""

import math
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from time import monotonic
from typing import TypeVar
from weakref import WeakValueDictionary

from chat_state.exceptions import LeaseLost, StoreUnavailable
from chat_state.process.heartbeat import heartbeat
from chat_state.runtime.config import Rules
from chat_state.runtime.renewal import Keeper
from chat_state.stores import StateStore
from chat_state.stores.outages import persistently
from chat_state.stores.records import Fence, Step, Turn, TurnContents
from chat_state.stores.storage import StepRecorded, lease_lost

T = TypeVar("T")

# Long enough for most restarts and failovers. After it the turn is released, to run again.
PATIENCE = 5.0
# An async handler is timed out by its own caller, which then goes on with the conversation on
# the same event loop. The heartbeat steps in this much later, for handlers that block.
_GRACE = 0.25
# A write that passed the fence this lately says as much as a check, which takes about as long.
_JUST_NOW = 0.005


# By owner, so that a turn which is ended in this process hears of it at once.
_held: WeakValueDictionary[str, "Lease"] = WeakValueDictionary()


def tell_holder(owner: str) -> None:
    """This owner's lease has been ended. In another process its keeper finds that out."""
    if lease := _held.get(owner):
        lease.mark_lost()


def lease_length(store: StateStore, rules: Rules) -> float:
    """Where nothing can renew a lease, as in a test case, it lasts as long as a turn may."""
    return rules.lock_ttl if store.can_renew() else rules.lock_ttl + rules.turn_timeout


class Lease:
    """It is renewed from when it is made until ``close``, and checked by every write."""

    def __init__(self, store: StateStore, rules: Rules, turn: Turn) -> None:
        self.turn, self.fence = turn, Fence(turn.id, turn.owner)
        self.length = lease_length(store, rules)
        self.stop: Future[None] = Future()
        """Done once the turn is no longer ours, so that its handler should stop."""
        self.hung: Future[None] = Future()
        """Done if the handler is still running after ``turn_timeout``."""
        self.refused = False
        """Whether a write was refused. The turn is then incomplete, whatever its handler says."""
        self.outage: StoreUnavailable | None = None
        """The error of a call that we gave up on. That too leaves the turn incomplete."""
        self.saw_outage = False
        """Whether the store has failed us since the last renewal."""
        self._turns, self._timeout = store.storage.turns, rules.turn_timeout
        self._deadline = math.inf
        self._confirmed_at = -math.inf
        self._unsaved: list[Step] = []
        self._keeper = Keeper.of(store) if self.length == rules.lock_ttl else None
        _held[turn.owner] = self
        if self._keeper:
            self._keeper.add(self)

    def close(self) -> None:
        """Stop renewing."""
        self.stop_clock()
        if self._keeper:
            self._keeper.remove(self)

    def mark_lost(self) -> None:
        """Tell the handler to stop."""
        with suppress(InvalidStateError):
            self.stop.set_result(None)

    # The handler's time

    def start_clock(self) -> None:
        """The handler starts now. Waiting for a thread was none of its time."""
        self._deadline = monotonic() + self._timeout
        if self._keeper:
            heartbeat.after(self._timeout + _GRACE, self._on_hang)

    def stop_clock(self) -> None:
        """The handler has ended. If it was in time, it stays so."""
        heartbeat.cancel(self._on_hang)
        if self.time_left() > 0:
            self._deadline = math.inf

    def time_left(self) -> float:
        """Seconds until ``turn_timeout``."""
        return self._deadline - monotonic()

    def timeout_error(self) -> LeaseLost:
        """The error of a turn that has outrun it."""
        return LeaseLost(
            f"Turn {self.turn.id} timed out: it ran for longer than turn_timeout "
            f"({self._timeout:g} s), and was fenced off."
        )

    def _on_hang(self) -> None:
        self.mark_lost()
        self.hung.set_result(None)

    # The store

    def call(self, call: Callable[[], T], on: type[StoreUnavailable] = StoreUnavailable) -> T:
        """Make a store call that is safe to repeat, through a lost connection or a short outage."""

        def noting_failure() -> T:
            try:
                return call()
            except on:
                self.saw_outage = True
                raise

        try:
            return persistently(noting_failure, PATIENCE, on)
        except on as error:
            self.outage = error
            raise

    def fenced(self, operation: Callable[[Fence], T], step: Step | None = None) -> T:
        """Call a storage method with this lease's fence, once."""
        try:
            if self.time_left() <= 0:
                raise self.timeout_error()
            asked_at = monotonic()
            result = operation(self.fence._replace(step=step) if step else self.fence)
            self._confirmed_at = asked_at if step and result is not False else self._confirmed_at
            return result
        except LeaseLost:
            self.refused = True
            self.mark_lost()
            raise

    def write(self, operation: Callable[[Fence], T], step: Step | None = None) -> T | bool:
        """The same through ``call``. True if the step shows that an earlier try was committed."""
        try:
            return self.call(lambda: self.fenced(operation, step))
        except StepRecorded:
            return True

    def confirm(self) -> None:
        """Raise ``LeaseLost`` unless the lease is live, and renew one that is half gone."""

        def check(fence: Fence) -> None:
            if self._turns.time_left([fence]).get(fence, 0) < self.length / 2:
                self._extend(fence)

        if self.stop.done() or monotonic() - self._confirmed_at > _JUST_NOW:
            self.write(check)

    def record(self, step: Step) -> None:
        """Record an effect that has happened. If the store is away, ``save_records`` will."""
        self._unsaved.append(step)
        self.write(self._extend, step)
        self._unsaved.remove(step)

    def save_records(self) -> None:
        """Try once more what ``record`` could not do."""
        for step in self._unsaved:
            with suppress(LeaseLost, StepRecorded):
                self._extend(self.fence._replace(step=step))

    def contents(self) -> TurnContents:
        """The turn's payload and steps, as they are stored now."""
        if contents := self.call(lambda: self._turns.contents(self.turn.id)):
            return contents
        raise lease_lost(self.fence)

    def _extend(self, fence: Fence) -> None:
        self._turns.renew(fence, self.length)

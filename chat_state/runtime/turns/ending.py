"""What becomes of a turn when an attempt has ended, and the commit of that."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from django.dispatch import Signal

from chat_state import signals
from chat_state.exceptions import StoreUnavailable
from chat_state.process.threads import helper_pool
from chat_state.runtime import lease as leases
from chat_state.runtime.lease import Lease
from chat_state.runtime.retry import pause_after
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import dependents, failures, order, transitions
from chat_state.runtime.turns.wrapper import notify_turn
from chat_state.stores.outages import persistently
from chat_state.stores.records import Change, Head, Snapshot, Turn
from chat_state.stores.transaction import Transaction

logger = logging.getLogger("chat_state")

# An interruption costs a turn nothing. One that meets this many is causing them, as by a write
# that the store always refuses, and must fail where it is seen.
_MAX_INTERRUPTIONS = 20
# An ending that the store has not taken after this long is left to the next claim.
_LONG_PATIENCE = 24 * 3600


class Ending(NamedTuple):
    """How an attempt ended, for whoever ran it."""

    error: BaseException | None
    more: bool
    """Whether to go on with the conversation."""
    runs_again: bool = False
    """Whether it waits for a retry, or its messages for the turn that interrupted it."""


class Fate(NamedTuple):
    """A transition to commit, and the signal to send if the turn was still ours."""

    transition: Callable[[Snapshot, Turn], Change] | None
    error: BaseException | None = None
    signal: Signal | None = None
    details: dict[str, Any] | None = None
    goes_on: bool = True

    def about(self, event: object) -> "Fate":
        """With the turn's event, if its signal carries that."""
        if self.signal is not signals.turn_failed:
            return self
        return self._replace(details={"error": self.error, "event": event})


RELEASED = Fate(transitions.release)


def fate_of(setup: Setup, lease: Lease, error: BaseException | None) -> Fate:
    """From how the handler ended, and from what its lease has met."""
    if lease.time_left() <= 0:
        return _failed(setup, lease.timeout_error(), needs_operator=True)
    is_lost = lease.refused or (error is not None and lease.stop.done())
    is_exiting = isinstance(error, SystemExit | KeyboardInterrupt)
    if lease.outage or is_exiting or (is_lost and lease.saw_outage):
        if not is_exiting:
            error = lease.outage or StoreUnavailable(
                f"Turn {lease.turn.id} lost its lease while the store was away, and will run again."
            )
        if error and lease.turn.attempt >= _MAX_INTERRUPTIONS:
            return _failed(setup, error, needs_operator=False)
        # A caller that went on would only meet the same trouble again, at once.
        return RELEASED._replace(error=error, goes_on=not setup.delivery.runs_in_caller())
    if is_lost:
        return Fate(None, error)
    if error is None:
        return Fate(partial(dependents.finish, setup.turns), signal=signals.turn_finished)
    pause = pause_after(setup.rules.retry, error, lease.turn.failures + 1)
    if pause is None:
        return _failed(setup, error, needs_operator=False)
    retry = partial(transitions.retry_later, rules=setup.rules, error=error, pause=pause)
    return Fate(retry, error, signals.turn_retrying, {"error": error, "pause": pause})


def _failed(setup: Setup, error: BaseException, *, needs_operator: bool) -> Fate:
    fail = partial(failures.fail, setup, error=error, needs_operator=needs_operator)
    return Fate(fail, error, signals.turn_failed)


class Conclusion:
    """Commits one fate. If the store is away it goes on trying, in a thread of its own."""

    def __init__(self, setup: Setup, lease: Lease, fate: Fate) -> None:
        self._setup, self._lease, self._fate, self._turn = setup, lease, fate, lease.turn
        self._transaction = Transaction(
            setup.turns, self._turn.conversation, self._decide, self._turn.id
        )

    def commit(self, claimed: Snapshot, if_late: Callable[[], None]) -> Ending:
        """``claimed`` saves a load. ``if_late`` is called after a commit that had to wait."""
        # A failure needs to know of the subscription, if there are follow-ups.
        is_enough = self._fate.signal is not signals.turn_failed or claimed.head.unfinished == 1
        try:
            patience = 0 if self._lease.outage else leases.PATIENCE
            return self._try(claimed if is_enough and not claimed.is_assumed else None, patience)
        except StoreUnavailable as error:
            logger.warning("The end of turn %s waits for its store: %s", self._turn.id, error)
            helper_pool.start(partial(self._keep_trying, if_late))
            return Ending(self._fate.error, False, self._fate.signal is signals.turn_retrying)
        except BaseException:
            self._lease.close()
            raise

    def _keep_trying(self, then: Callable[[], None]) -> None:
        self._lease.saw_outage = True
        try:
            persistently(lambda: self._try(None, 0), _LONG_PATIENCE)
        finally:
            self._lease.close()
        then()

    def _try(self, earlier: Snapshot | None, patience: float) -> Ending:
        self._lease.save_records()
        was_ours, ending = self._transaction.run(earlier, patience)
        self._lease.close()
        if not was_ours:
            notify_turn(signals.lease_lost, self._setup, self._turn)
        elif signal := self._fate.signal:
            notify_turn(signal, self._setup, self._turn, **self._fate.details or {})
        return ending

    def _decide(self, snapshot: Snapshot) -> tuple[tuple[bool, Ending], Change | None]:
        turn, fate = snapshot.turn, self._fate
        if turn and turn.owner == self._turn.owner:
            writes = fate.transition and fate.transition(snapshot, turn)
            more = bool(writes and fate.goes_on and self._has_more(writes.head, snapshot.now()))
            return (
                bool(writes),
                Ending(fate.error, more, fate.signal is signals.turn_retrying),
            ), writes
        # Whoever took the turn over counted us as dead, but it was the store that was away.
        wronged = turn and turn.deaths > self._turn.deaths and self._lease.saw_outage
        if turn and wronged and turn.attempt < _MAX_INTERRUPTIONS:
            writes = transitions.pardon(
                snapshot, turn, dependents.dependents_of(self._setup.turns, [turn])
            )
            return (False, Ending(fate.error, more=True)), writes
        status = turn and turn.status
        # A turn that an operator has released from us is not for us to claim again.
        more = snapshot.head.waiting > 0 and status != "waiting" and fate.goes_on
        return (False, Ending(fate.error, more, status == "merged")), None

    def _has_more(self, head: Head, now: float) -> bool:
        if head.unfinished or head.timer_at is None:
            return bool(head.unfinished)
        horizon = self._setup.delivery.horizon()
        return head.timer_at <= now or order.needs_wake(head, head.timer_at, now, horizon)

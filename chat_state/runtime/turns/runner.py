"""Claims a conversation's turns and runs them, one after another."""

import logging
from functools import partial
from time import monotonic
from typing import NamedTuple

from django.db import connections

from chat_state import signals
from chat_state.exceptions import LeaseLost, StoreUnavailable
from chat_state.process.callers import Caller, run_blocking
from chat_state.process.threads import adopt_thread
from chat_state.runtime.lease import lease_length
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import transitions, wrapper
from chat_state.runtime.turns.execution import Attempt, Claim, Ending
from chat_state.runtime.turns.transitions import MAX_DEATHS, LeaseTerms
from chat_state.stores.ids import new_owner
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Conversation, Snapshot, Turn

logger = logging.getLogger("chat_state")

_DIED = f"The turn's worker died, or lost the store, {MAX_DEATHS} times while running it."


class _PassedOver(NamedTuple):
    """A turn that left the queue without running."""

    turn: Turn
    error: BaseException | None


class Runner:
    """Works on one conversation. ``own_id`` is the turn of the caller's own event."""

    def __init__(self, setup: Setup, conversation: Conversation, own_id: str = "") -> None:
        self._setup, self._conversation, self._own_id = setup, conversation, own_id
        self._rules = setup.rules
        self.own: Ending | None = None
        """How the caller's own turn ended, if it ran here."""
        self.count = 0

    def lease_terms(self) -> LeaseTerms:
        """The lease to ask for in one claim."""
        return LeaseTerms(new_owner(), lease_length(self._setup.store, self._rules))

    def attempt(self, claim: Claim) -> Attempt:
        """Call this in the thread that made the claim, so that renewal starts at once."""
        return Attempt(self._setup, claim, self._stand_in)

    async def run(self, caller: Caller, attempt: Attempt) -> bool:
        """Run one turn, and say whether to go on."""
        own = attempt.turn.id == self._own_id
        ending = await attempt.run(caller, own=own)
        self.count += 1
        if own:
            self.own = ending
        if isinstance(ending.error, SystemExit | KeyboardInterrupt):
            raise ending.error
        return ending.more

    async def run_next(self, caller: Caller, only: str | None = None) -> bool:
        """Claim and run the next turn. With ``only``, do nothing unless that turn is next."""
        attempt = await caller.store(self._claim, only)
        return attempt is not None and await self.run(caller, attempt)

    async def drain(self, caller: Caller) -> None:
        """Run turns until none is due."""
        while await self.run_next(caller):
            pass

    async def proceed(self, caller: Caller) -> None:
        """Get recorded turns going, as the channel's delivery says. If that fails, resume will."""
        try:
            if self._setup.delivery.runs_in_caller():
                await self.drain(caller)
            else:
                await caller.store(self.wake)
        except StoreUnavailable as error:
            logger.warning("Turns of channel %r wait for resume: %s", self._setup.name, error)

    def wake(self) -> None:
        """Tell the delivery of the conversation's next turn."""

        def decide(snapshot: Snapshot) -> tuple[Turn | None, Change | None]:
            if turn := transitions.next_turn(snapshot, self._rules):
                return turn, None
            return None, transitions.postpone_due_time(snapshot, self._rules)

        if wrapper.put_off(self.wake):
            return
        if turn := self._setup.turns.transact(self._conversation, decide):
            self._setup.delivery.wake(turn, monotonic())

    def _claim(self, only: str | None) -> Attempt | None:
        if wrapper.put_off(lambda: run_blocking(self.drain)):
            return None
        transact = self._setup.turns.transact
        while found := transact(self._conversation, partial(self._decide, only)):
            if isinstance(found, Claim):
                return self.attempt(found)
            if found.error:
                wrapper.notify_turn(signals.turn_failed, self._setup, found.turn, error=found.error)
            only = None
        return None

    def _decide(
        self, only: str | None, snapshot: Snapshot
    ) -> tuple[Claim | _PassedOver | None, Change | None]:
        rules = self._rules
        if (turn := transitions.next_turn(snapshot, rules)) is None:
            return None, transitions.postpone_due_time(snapshot, rules)
        if only not in (None, turn.id):
            return None, None
        if turn.status == AWAITS_SUBSCRIPTION and not snapshot.subscribed:
            return _PassedOver(turn, None), transitions.forget(snapshot, turn)
        if transitions.is_poison(turn):
            error = LeaseLost(_DIED)
            return _PassedOver(turn, error), transitions.fail_poison(snapshot, rules, turn, error)
        writes = transitions.claim(snapshot, rules, turn, self.lease_terms())
        return Claim.after(snapshot, writes), writes

    def _stand_in(self, hung: Attempt) -> None:
        """The thread that held the conversation hangs, so this one ends its turn and goes on."""
        adopt_thread()
        try:
            if hung.time_out().more:
                run_blocking(Runner(self._setup, self._conversation).proceed)
        except StoreUnavailable as error:
            logger.warning("A timeout in channel %r went unrecorded: %s", self._setup.name, error)
        finally:
            connections.close_all()

"""Runs a conversation's turns one after another, or has a worker woken for them."""

import asyncio
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from time import monotonic

from chat_state.exceptions import StoreUnavailable
from chat_state.process.callers import Caller, LoopCaller, detach, run_blocking, run_on_loop
from chat_state.process.testing import in_isolated_test
from chat_state.process.threads import background_pool, helper_pool
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import claims, order, transitions, wrapper
from chat_state.runtime.turns.ending import Ending
from chat_state.runtime.turns.execution import Attempt, Claim
from chat_state.stores.records import Change, Conversation, Snapshot, Turn
from chat_state.stores.transaction import CommitUnknown

logger = logging.getLogger("chat_state")

# A third of the 30 s after which gunicorn, by default, kills a request.
CALLERS_TIME = 10.0
# By how much a worker's clock may make a delayed wake early.
_CLOCK_SLACK = 2.0


class Runner:
    """Works on one conversation, for a caller that has its own things to do, or for a worker."""

    def __init__(
        self, setup: Setup, conversation: Conversation, own_id: str = "", *, is_worker: bool = False
    ) -> None:
        """``own_id`` is the turn of the caller's own event."""
        self._setup, self._conversation, self._rules = setup, conversation, setup.rules
        self._own_id, self._is_worker = own_id, is_worker
        self.own: Ending | None = None
        """How the caller's own turn ended, if it ran here."""
        self.count = 0
        self._was_woken = False
        self._time_for_others = CALLERS_TIME if own_id else math.inf

    # Getting turns going

    async def proceed(self, caller: Caller, turn: Turn | None = None) -> None:
        """Run or wake, as the delivery says. If that fails, resume will. ``turn`` saves a load."""
        with self._leaving_an_outage_to_resume():
            if await caller.store(self._wake_unless_run_here, turn):
                await self.drain(caller)

    def hand_over(self) -> None:
        """Go on in the background, for a caller that cannot."""
        fresh = Runner(self._setup, self._conversation)
        background_pool.start(lambda: run_blocking(fresh.proceed))

    def start(self, attempt: Attempt) -> None:
        """Run a claimed turn in the background pool, as if a wake had found it."""

        async def run(caller: Caller) -> None:
            if await self.run(caller, attempt):
                await self.proceed(caller)

        background_pool.start(partial(run_blocking, run))

    def wake(self, turn: Turn | None = None, *, was_woken: bool = False) -> None:
        """Tell the delivery of the next turn, and when it is due.

        ``was_woken``: we are answering a wake, which may have come a moment early.
        """
        delivery, rules = self._setup.delivery, self._rules

        def decide(snapshot: Snapshot) -> tuple[tuple[str, float] | None, Change | None]:
            if turn := order.next_turn(snapshot, rules):
                return (turn.id, 0.0), None
            turn, clock, head = order.upcoming(snapshot, rules), snapshot.clock, snapshot.head
            if was_woken and (head.woken_for or 0) < clock + _CLOCK_SLACK:
                head = head._replace(woken_for=None)
            at = order.due_at(turn, clock) if turn and turn.status != "running" else None
            if at is None or not order.needs_wake(head, at, clock, delivery.horizon()):
                return None, transitions.note_times(snapshot, rules)
            # It names no turn, since by then another may be the next.
            return ("", snapshot.read_at + at - clock), transitions.note_times(snapshot, rules, at)

        if wrapper.put_off(self.wake):
            return
        found = (turn.id, 0.0) if turn else self._setup.turns.transact(self._conversation, decide)
        if found:
            delivery.wake(self._conversation, *found)

    def wake_for_timer(self) -> None:
        """A timer has been set. Where turns run in their caller, resume finds it."""
        with self._leaving_an_outage_to_resume():
            self._wake_unless_run_here(None)

    def _wake_unless_run_here(self, turn: Turn | None) -> bool:
        if not (runs_here := self._setup.delivery.runs_in_caller()):
            self.wake(turn)
        return runs_here

    @contextmanager
    def _leaving_an_outage_to_resume(self) -> Iterator[None]:
        try:
            yield
        except StoreUnavailable as error:
            logger.warning("Turns of channel %r wait for resume: %s", self._setup.name, error)

    # Running them

    async def drain(self, caller: Caller) -> None:
        """Run turns until none is due, or until the caller has given enough of its time."""
        while not caller.cancellation and self._time_for_others > 0:
            if not await self.run_next(caller):
                return
        if isinstance(caller, LoopCaller) and not caller.cancellation:
            detach(self._go_on_on_this_loop(), context=Context())
        else:
            self.hand_over()

    async def run_next(self, caller: Caller, only: str = "") -> bool:
        """Run the next turn, unless ``only`` names another, and say whether to go on."""
        found = await caller.store(self._claim, only, False)
        if found is not claims.Blocked.NEEDS_QUARANTINE:
            return isinstance(found, Attempt) and await self.run(caller, found)
        quarantine = claims.quarantine()
        if not quarantine.acquire(blocking=False):
            self._time_for_others -= 0.1
            await caller.sleep(0.1)
            return True
        try:
            found = await caller.store(self._claim, only, True)
            return isinstance(found, Attempt) and await self.run(caller, found)
        finally:
            quarantine.release()

    async def answer_wake(self, caller: Caller, turn_id: str) -> None:
        """Run one turn, and wake again, so that other conversations get theirs in between.

        A wake that comes late or twice does nothing.
        """
        self._was_woken = True
        with self._leaving_an_outage_to_resume():
            if await self.run_next(caller, turn_id):
                await self.proceed(caller)

    async def run(self, caller: Caller, attempt: Attempt) -> bool:
        """Run one claimed turn, and say whether to go on."""
        if attempt.turn.id == self._own_id:
            self._stand_in_if_hung(attempt)
            self.own = ending = await attempt.run(caller, own=True)
        else:
            started_at = monotonic()
            ending = await self._run_apart(caller, attempt)
            self._time_for_others -= monotonic() - started_at
        self.count += 1
        if isinstance(ending.error, SystemExit | KeyboardInterrupt):
            raise ending.error
        return ending.more

    def attempt(self, claim: Claim) -> Attempt:
        """Call this in the thread that made the claim, so that renewal starts at once."""
        return Attempt(self._setup, claim, self)

    def release_unconfirmed(self, claim: object) -> None:
        """A claim that was made, with its reply lost, would else be counted as a worker's death."""
        if isinstance(claim, Claim):
            helper_pool.start(self.attempt(claim).release)

    def _claim(self, only: str, in_quarantine: bool) -> Attempt | claims.Blocked | None:
        if wrapper.put_off(lambda: run_blocking(self.drain)) or not wrapper.may_start():
            return None
        if in_isolated_test():
            self._time_for_others = math.inf
        try:
            found = claims.claim_next(
                self._setup, self._conversation, only, in_quarantine=in_quarantine
            )
        except CommitUnknown as unknown:
            self.release_unconfirmed(unknown.result)
            raise
        if found is claims.Blocked.TOO_EARLY and not self._setup.delivery.runs_in_caller():
            self.wake(was_woken=self._was_woken and not only)
        if not isinstance(found, Claim):
            return found
        attempt = self.attempt(found)
        # Workers wake one another for parallel turns, so a backlog needs few messages.
        head = found.snapshot.head
        if self._was_woken and self._rules.mode == "parallel" and (head.waiting or head.timers):
            with self._leaving_an_outage_to_resume():
                self.wake()
        return attempt

    async def _run_apart(self, caller: Caller, attempt: Attempt) -> Ending:
        in_this_thread = self._is_worker or isinstance(caller, LoopCaller)
        if in_this_thread:
            self._stand_in_if_hung(attempt)
        hung = None if in_this_thread else attempt.lease.hung
        try:
            return await wrapper.apart(caller, self._setup, attempt.run, hung) or attempt.end()
        except asyncio.CancelledError:
            if not attempt.has_started:  # The loop is closing.
                helper_pool.start(attempt.release)
            raise

    def _stand_in_if_hung(self, attempt: Attempt) -> None:
        """A handler that blocks cannot be stopped, so another thread ends its turn and goes on."""

        def stand_in() -> None:
            if attempt.end().more:
                self.hand_over()

        attempt.lease.hung.add_done_callback(lambda hung: helper_pool.start(stand_in))

    async def _go_on_on_this_loop(self) -> None:
        """The handlers' clients may be bound to it. But a loop that served one call now closes."""
        try:
            await asyncio.sleep(0.1)
        except asyncio.CancelledError:
            self.hand_over()
            raise
        await run_on_loop(self._setup.store, Runner(self._setup, self._conversation).proceed)

"""Runs a conversation's turns one after another, or has a worker woken for them."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from time import monotonic

from chat_state.exceptions import StoreUnavailable
from chat_state.log import logger
from chat_state.process.testing import in_isolated_test
from chat_state.process.threads import background_pool, helper_pool, log_error
from chat_state.process.transactions import defer_to_commit
from chat_state.process.waiting import caller, detach, in_greenlet, run_on_loop
from chat_state.runtime.engine import background, wait_queues
from chat_state.runtime.engine.attempt import Attempt
from chat_state.runtime.engine.claims import Blocked, Claim, Parked, claim_next
from chat_state.runtime.engine.ending import Ending
from chat_state.runtime.engine.isolation import may_start, needs_own_connections, run_isolated
from chat_state.runtime.engine.shutdown import shutdown
from chat_state.runtime.engine.suspects import is_suspect, suspects
from chat_state.runtime.setup import Setup
from chat_state.stores.chat.swap import CommitUnknown
from chat_state.stores.records import Conversation, Turn

# A third of the 30 s after which gunicorn, by default, kills a request.
CALLERS_TIME = 10.0


class Runner:
    """Works on one conversation, for a caller that has its own things to do, or for a worker."""

    def __init__(
        self, setup: Setup, conversation: Conversation, own_id: str = "", *, is_task: bool = False
    ) -> None:
        """``own_id`` is the turn of the caller's own event. ``is_task``: the caller is a task of
        Celery's or Django's, whose thread is the turn's to use, and whose worker handles SIGTERM.
        """
        self._setup, self._conversation = setup, conversation
        self._own_id, self._is_task = own_id, is_task
        self.own: Ending | None = None
        """How the caller's own turn ended, if it ran here."""
        self.count = 0
        self.woken: list[Conversation] | None = None
        """If a list, woken turns' conversations are added to it, for the caller to run."""
        self._was_woken = False
        self._time_for_others = CALLERS_TIME if own_id else math.inf

    # Getting turns going

    def proceed(self, turn: Turn | None = None) -> None:
        """Run the conversation's turns or wake a worker, as the delivery says.

        If that fails, resume will find them. Passing the next ``turn`` saves a load.
        """
        with self._leaving_an_outage_to_resume():
            self._setup.wake(self._conversation, turn)
            if self._setup.delivery.runs_in_caller():
                self.drain()

    def continue_in_background(self) -> None:
        """Continue the conversation in a background thread, for a caller that cannot."""
        background_pool.start(Runner(self._setup, self._conversation).proceed)

    def start(self, attempt: Attempt) -> None:
        """Run a claimed turn in the background, as if a wake had found it."""
        self._was_woken = True
        work = partial(self.run_and_proceed, attempt)
        background.start(self._setup, attempt.turn.tenant_ref, work)

    def run_and_proceed(self, attempt: Attempt) -> None:
        if self._run(attempt):
            self.proceed()

    def answer_wake(self, turn_id: str) -> None:
        """Run one turn, and wake again, so that other conversations get theirs in between.

        A wake that comes late or twice does nothing.
        """
        self._was_woken = True
        with self._leaving_an_outage_to_resume():
            if self.run_next(turn_id):
                self.proceed()

    def drain(self) -> None:
        """Run turns until none is due, or until the caller has given enough of its time."""
        while not caller().cancellation and self._time_for_others > 0:
            if not self.run_next():
                return
        if in_greenlet() and not caller().cancellation:
            detach(self._continue_on_this_loop(), Context()).add_done_callback(log_error)
        else:
            self.continue_in_background()

    async def _continue_on_this_loop(self) -> None:
        """Run the remaining turns on this loop, to which the handlers' clients may be bound.

        It first waits a moment: a loop that served one request cancels it, and a thread takes over.
        """
        try:
            await asyncio.sleep(0.1)
        except asyncio.CancelledError:
            self.continue_in_background()
            raise
        await run_on_loop(Runner(self._setup, self._conversation).proceed)

    @contextmanager
    def _leaving_an_outage_to_resume(self) -> Iterator[None]:
        try:
            yield
        except StoreUnavailable as error:
            logger.warning("Turns of channel %r wait for resume: %s", self._setup.name, error)

    # Claiming

    def run_next(self, only: str = "") -> bool:
        """Run the next turn, unless ``only`` names another, and say whether to go on."""
        attempt = self._claim(only)
        return attempt is not None and self._run(attempt)

    def begin(self, claim: Claim) -> Attempt:
        """Make the claim's attempt. Call this right after the claim, so renewal starts at once."""
        attempt = Attempt(self._setup, claim)
        shutdown.add(attempt, listen=not self._is_task)
        return attempt

    def release_unconfirmed(self, claim: object) -> None:
        """Release a claim whose commit got no reply, or it could count as a worker's death."""
        if isinstance(claim, Claim):
            helper_pool.start(partial(self._release, self.begin(claim)))

    def _claim(self, only: str) -> Attempt | None:
        setup, conversation = self._setup, self._conversation
        if defer_to_commit(self.drain) or not may_start():
            return None
        if in_isolated_test():
            self._time_for_others = math.inf
        with suspects.claiming() as admit:
            try:
                found = claim_next(setup, conversation, only, admit)
            except CommitUnknown as unknown:
                self.release_unconfirmed(unknown.result)
                raise
            attempt = self.begin(found) if isinstance(found, Claim) else None
        if found is Blocked.TOO_EARLY:
            was_woken = self._was_woken and not only
            setup.delivery.wake_next(setup.turns, conversation, was_woken=was_woken)
        if isinstance(found, Parked):
            self._wake_parked(found.turn)  # What it waits for may have come meanwhile.
            if setup.rules.mode.overlaps:
                setup.wake(conversation)
        if attempt is None:
            return None
        head = attempt.claim.snapshot.head
        # Workers wake one another for parallel turns, so a backlog needs few messages.
        if self._was_woken and setup.rules.mode.overlaps and (head.waiting or head.timers):
            setup.wake(conversation)
        return attempt

    # Running

    def _run(self, attempt: Attempt) -> bool:
        """Run one claimed turn, and say whether to go on."""
        if self._moves_to_loop(attempt):
            return False
        is_own = attempt.turn.id == self._own_id
        attempt.waiting_caller = caller() if is_own or self._is_task else None
        started_at, run = monotonic(), partial(self._handle_and_end, attempt, is_own)
        if stays_here := is_own or self._is_task or in_greenlet():
            self._end_when_overrun(attempt)
        if is_own:
            self.own = ending = run()
        else:
            in_time = run_isolated(run, None if stays_here else attempt.lease.overrun)
            ending = in_time or self._end(attempt, partial(attempt.end, None))
            self._time_for_others -= monotonic() - started_at
        self.count += 1
        if isinstance(ending.error, SystemExit | KeyboardInterrupt):
            raise ending.error
        return ending.more

    def _moves_to_loop(self, attempt: Attempt) -> bool:
        """Move a background worker from its thread to the event loop, if the handler is async.

        Returns whether it has moved.
        """
        if not self._was_woken or self._is_task or in_greenlet() or not attempt.has_async_handler():
            return False
        rest = partial(self.run_and_proceed, attempt)
        return background.start_on_loop(attempt.turn.tenant_ref, rest)

    def _handle_and_end(self, attempt: Attempt, is_own: bool) -> Ending:
        try:
            error = attempt.handle(own_connections=needs_own_connections(is_callers_own=is_own))
        except GeneratorExit:
            shutdown.discard(attempt)
            raise
        # We pass no cancellation on to a handler, so it reaches both only as their loop closes.
        if isinstance(error, asyncio.CancelledError) and caller().cancellation:
            self._release(attempt)
            return Ending("released", error)
        return self._end(attempt, partial(attempt.end, error))

    def _end_when_overrun(self, attempt: Attempt) -> None:
        """Have another thread end the turn and go on, if the handler outruns its time.

        A handler that blocks cannot be stopped.
        """

        attempt.lease.overrun.add_done_callback(partial(self._on_overrun, attempt))

    def _on_overrun(self, attempt: Attempt, overrun: object) -> None:
        def end() -> None:
            if self._end(attempt, partial(attempt.end, None)).more:
                self.continue_in_background()

        helper_pool.start(end)

    def _release(self, attempt: Attempt) -> None:
        self._end(attempt, attempt.release)
        self.continue_in_background()

    def _end(self, attempt: Attempt, commit: Callable[[], Ending]) -> Ending:
        try:
            ending = commit()
        finally:
            shutdown.discard(attempt)
            if attempt.late_commit:
                attempt.late_commit.add_done_callback(
                    lambda committed: self.continue_in_background()
                )
        turn = attempt.turn
        is_through = bool(turn.outage_tries) and ending.awaited_service != turn.service
        self._wake_parked(turn, after_outage=is_through)
        return ending

    def _wake_parked(self, left: Turn, *, after_outage: bool = False) -> None:
        """Wake the parked turns that may start because ``left`` has ended or is parked."""
        setup = self._setup
        with self._leaving_an_outage_to_resume():
            woken = wait_queues.after_outage(setup, left.service) if after_outage else []
            if setup.rules.max_running_per_tenant:
                woken += wait_queues.fill_slots(setup, left.tenant_ref)
            if is_suspect(left):
                woken += wait_queues.next_suspects(setup)
            for turn in woken:
                if self.woken is not None:
                    self.woken.append(turn.conversation)
                elif not setup.delivery.runs_in_caller():
                    setup.wake(turn.conversation)
                elif not in_isolated_test():
                    background.start(
                        setup, turn.tenant_ref, Runner(setup, turn.conversation).proceed
                    )

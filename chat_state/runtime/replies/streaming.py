"""Shows a stream while it is written."""

import asyncio
import math
from abc import ABC, abstractmethod
from contextvars import copy_context
from functools import partial
from time import monotonic

from chat_state.exceptions import LeaseLost
from chat_state.internals import run_in_context, running_loop
from chat_state.process.heartbeat import heartbeat
from chat_state.process.testing import in_isolated_test
from chat_state.process.threads import helper_pool
from chat_state.process.transactions import open_transactions
from chat_state.process.turn_connections import as_user_call, let_go_of_connections
from chat_state.process.waiting import Mutex, detach, run_on_loop
from chat_state.runtime.effects.log import StepLog
from chat_state.runtime.replies.content import Draft, Listener, LiveReply


class Display(ABC):
    """Where a stream is shown. Times are those of ``monotonic``."""

    quiet_until = 0.0
    """The display takes no draft before this time."""
    due_at = math.inf
    """When the display wants the draft again, even if the draft has not changed."""
    holds_up_stream = True
    """Whether the stream waits while a change is shown. If not, only the timer shows changes."""

    @abstractmethod
    def show(self, draft: Draft) -> None:
        """Bring what people see closer to the draft."""

    def changed(self, live: LiveReply) -> None:  # noqa: B027
        """Called for each piece, whatever the pace. It must not block."""

    def finish(self, whole: Draft) -> None:  # noqa: B027
        """Called when the stream has ended, and its text is recorded."""

    @abstractmethod
    def abandon(self, draft: Draft, error: BaseException) -> None:
        """Called when the stream has ended with this error. It may or may not run again."""


class Streaming(Listener):
    """Shows each change when the display is ready for it, also if the stream has fallen silent."""

    def __init__(self, live: LiveReply, display: Display, log: StepLog) -> None:
        self._live, self._display, self._lease = live, display, log.lease
        # A piece may come from inside one of the stream's steps, but showing it must not count as
        # part of that step.
        self._in_reply_steps = partial(log.inside_exactly, log.within)
        self._showing, self._context, self._loop = Mutex(), copy_context(), running_loop()
        self._has_news = False
        # No other thread or task could write into the caller's transaction.
        self._has_timer = not (in_isolated_test() or open_transactions())
        self._timer_at = math.inf
        """When the timer is set for. It stays so until the timer has shown the draft."""
        self._timer: asyncio.TimerHandle | None = None
        self.failure: Exception | None = None
        """An error from the display, which ends the showing.

        The stream goes on, so that a rerun need not pay for it again.
        """

    def run(self) -> Draft:
        try:
            try:
                self.changed()
                self._live.write(self)
            finally:
                self._stop()
        except GeneratorExit:
            raise
        except BaseException as error:
            self._display.abandon(self._live.draft(), error)
            raise
        return self._live.draft()

    def changed(self) -> None:
        if self._note_change():
            self._show_if_due()

    async def achanged(self) -> None:
        if self._note_change():
            await run_on_loop(self._show_if_due)

    def changed_elsewhere(self) -> None:
        """As ``changed``, for any thread. It leaves the showing to the timer."""

        def note() -> None:
            self._has_news = True
            self._display.changed(self._live)
            self._set_timer()

        self._loop.call_soon_threadsafe(note) if self._loop else note()

    def _note_change(self) -> bool:
        """Note a new piece, and return whether the stream itself must show the draft at once."""
        if isinstance(self.failure, LeaseLost):
            raise self.failure
        if self._lease and self._lease.stopped.done():
            raise LeaseLost(f"Turn {self._lease.turn.public_id} was stopped, so its stream ends.")
        self._has_news = True
        self._display.changed(self._live)
        is_its_job = self._display.holds_up_stream or not self._has_timer
        if is_its_job and self._next_at() <= monotonic():
            return True
        self._set_timer()
        return False

    def _show_if_due(self) -> None:
        if not self._showing.try_acquire():
            let_go_of_connections()  # The timer's outlet may be waiting for them.
            return
        try:
            if self._next_at() <= monotonic():
                self._has_news = False
                with self._in_reply_steps():
                    self._display.show(self._live.draft())
        except Exception as error:
            self.failure = error
        finally:
            self._timer_at = math.inf
            self._showing.release()
        self._set_timer()

    def _next_at(self) -> float:
        wanted_at = 0 if self._has_news else self._display.due_at
        return max(wanted_at, self._display.quiet_until) if self.failure is None else math.inf

    # The timer

    def _set_timer(self) -> None:
        if not self._has_timer or (at := self._next_at()) >= self._timer_at:
            return
        self._timer_at = at
        if self._loop is None:
            heartbeat.after(at - monotonic(), self._show_in_thread)
            return
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(at - monotonic(), self._show_on_loop)

    def _show_on_loop(self) -> None:
        detach(run_on_loop(self._show_if_due), self._context.copy())

    def _show_in_thread(self) -> None:
        def show() -> None:
            with as_user_call():
                self._show_if_due()

        helper_pool.start(partial(run_in_context, self._context.copy(), show))

    def _stop(self) -> None:
        """Stop the timer, and take the mutex for good, so that nothing is shown after this."""
        self._has_timer = False
        self._timer.cancel() if self._timer else heartbeat.cancel(self._show_in_thread)
        if not self._showing.try_acquire():
            let_go_of_connections()
            self._showing.acquire()

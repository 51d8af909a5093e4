"""Shows a stream while it is written."""

import math
import threading
from abc import ABC, abstractmethod
from contextvars import copy_context
from functools import partial
from time import monotonic

from chat_state.exceptions import LeaseLost
from chat_state.internals import run_in_context
from chat_state.process.callers import Caller, run_blocking
from chat_state.process.heartbeat import heartbeat
from chat_state.process.testing import in_isolated_test
from chat_state.process.threads import helper_pool
from chat_state.process.transactions import open_transactions
from chat_state.process.turn_connections import as_user_call, let_go_of_connections
from chat_state.runtime.effects.lease import Lease
from chat_state.runtime.replies.content import Draft, Source


class Display(ABC):
    """Where a stream is shown. Times are those of ``monotonic``."""

    quiet_until = 0.0
    """It takes no draft before this."""
    due_at = math.inf
    """When it wants the draft again, even if that has not changed."""

    @abstractmethod
    async def show(self, caller: Caller, draft: Draft) -> None:
        """Bring what people see closer to the draft."""

    def changed(self, source: Source) -> None:  # noqa: B027
        """Called for each piece, whatever the pace. It must not block."""

    async def finish(self, caller: Caller, whole: Draft) -> None:  # noqa: B027
        """The stream has ended, and its text is recorded."""

    @abstractmethod
    async def abandon(self, caller: Caller, draft: Draft, error: BaseException) -> None:
        """The stream has ended with this error, and may or may not run again."""


class Streaming:
    """The stream's reader shows each change. A timer does so where the stream has fallen silent."""

    def __init__(self, source: Source, display: Display, lease: Lease | None) -> None:
        self._source, self._display, self._lease = source, display, lease
        self._showing, self._context = threading.Lock(), copy_context()
        self._has_news = self._has_timer = False
        self.failure: Exception | None = None
        """It ends the showing, but not the stream, which a rerun then need not pay for again."""

    async def run(self, caller: Caller) -> Draft:
        self._has_timer = await caller.store(_other_threads_see_our_data)
        try:
            try:
                await self._changed(caller)
                await self._source.write(caller, partial(self._changed, caller))
            finally:
                await self._stop(caller)
        except GeneratorExit:
            raise
        except BaseException as error:
            await self._display.abandon(caller, self._source.draft(), error)
            raise
        return self._source.draft()

    async def _changed(self, caller: Caller) -> None:
        if isinstance(self.failure, LeaseLost):
            raise self.failure
        if self._lease and self._lease.stopped.done():
            raise LeaseLost(f"Turn {self._lease.turn.public_id} was stopped, so its stream ends.")
        self._has_news = True
        self._display.changed(self._source)
        await self._show_if_due(caller)

    async def _show_if_due(self, caller: Caller) -> None:
        if not self._showing.acquire(blocking=False):
            let_go_of_connections()  # The timer's outlet may be waiting for them.
            return
        try:
            if self._next_at() <= monotonic():
                self._has_news = False
                await self._display.show(caller, self._source.draft())
        except Exception as error:
            self.failure = error
        finally:
            self._showing.release()
        if self._has_timer and (at := self._next_at()) < math.inf:
            heartbeat.after(at - monotonic(), self._beat)

    def _next_at(self) -> float:
        wanted_at = 0 if self._has_news else self._display.due_at
        return max(wanted_at, self._display.quiet_until) if self.failure is None else math.inf

    def _beat(self) -> None:
        def show() -> None:
            with as_user_call():
                run_blocking(self._show_if_due)

        helper_pool.start(partial(run_in_context, self._context.copy(), show))

    async def _stop(self, caller: Caller) -> None:
        """The lock is kept, so nothing is shown after this."""
        self._has_timer = False
        heartbeat.cancel(self._beat)
        if not self._showing.acquire(blocking=False):
            let_go_of_connections()
            await caller.user(self._showing.acquire)


def _other_threads_see_our_data() -> bool:
    return not (in_isolated_test() or open_transactions())

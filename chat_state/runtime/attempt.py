"""One run of one claimed turn, from its handler to the record of how it ended."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from chat_state import signals
from chat_state.exceptions import StoreUnavailable
from chat_state.process.callers import Caller, Overdue
from chat_state.runtime import schedule
from chat_state.runtime.events import Action, Message
from chat_state.runtime.handlers import Handler
from chat_state.runtime.lease import Lease
from chat_state.runtime.notify import notify_turn
from chat_state.runtime.payloads import Payload
from chat_state.runtime.schedule import Claim
from chat_state.runtime.steps import TurnSteps
from chat_state.runtime.thread import Speaker, Thread
from chat_state.stores.changes import change
from chat_state.stores.records import Change, Fence, Head, Turn, TurnContents, View
from chat_state.stores.storage import lease_lost

if TYPE_CHECKING:
    from chat_state.runtime.channel import Channel

# The handler has run, and would run again if its end went unrecorded. That is worth a short
# wait for the store; the first retry only replaces a connection that went stale meanwhile.
_RETRY_PAUSES = (0.0, 0.2, 0.8)


class Ending(NamedTuple):
    error: BaseException | None
    more: bool
    """Whether we should go on with the conversation's other turns."""


class Attempt:
    def __init__(
        self, channel: "Channel", claim: Claim, carry_on: Callable[[Callable[[], bool]], None]
    ) -> None:
        """After a timeout, a new thread calls ``carry_on`` with the call that ends the turn."""
        self._channel, self._claim, self._turn = channel, claim, claim.turn
        self._rules, self._turns = channel.config.rules, channel.store.storage.turns
        self.turn_id = claim.turn.id
        self._lease = Lease(channel.store, self._rules, claim.turn)
        self._lease.keep(lambda: carry_on(lambda: self._time_out().more))

    async def run(self, caller: Caller, payload: str | None, *, own: bool) -> Ending:
        """``own``: it is the caller's turn, which the caller's cancellation may therefore stop."""
        try:
            error = await self._handle(caller, payload, own)
            left_hanging = isinstance(error, asyncio.CancelledError) and not own
            stopping = left_hanging and caller.cancellation is not None
            return await caller.store(self._end, error, stopping)
        finally:
            self._lease.stop()

    async def _handle(self, caller: Caller, payload: str | None, own: bool) -> BaseException | None:
        try:
            handler, thread, subject = await caller.store(self._begin, payload)
            left = self._lease.time_left()
            await caller.user(handler, thread, subject, timeout=left, shield=not own)
        except GeneratorExit:
            raise
        except Overdue:
            return self._lease.timeout_error()
        except BaseException as error:
            return error
        return None

    def _begin(self, payload: str | None) -> tuple[Handler, Thread, Message | Action]:
        turn = self._turn
        notify_turn(signals.turn_started, self._channel, turn)
        contents = TurnContents(payload, {}) if payload else self._turns.contents(turn.id)
        if contents is None:
            raise lease_lost(Fence(turn.id, turn.owner))
        stored = Payload.unpack(contents.payload)
        speaker = Speaker(stored.user_id, stored.event.actor, stored.event.platform)
        steps = TurnSteps(self._lease, turn.id, contents.steps)
        thread = Thread(self._channel, turn.conversation, speaker, steps, turn.id, turn.attempt)
        if isinstance(stored.subject, Message):
            thread.transcript.append(stored.subject.text, role="user")
        return self._channel.handlers.find(stored.subject), thread, stored.subject

    def _end(self, error: BaseException | None, stopping: bool) -> Ending:
        if self._lease.time_left() <= 0:
            return Ending(error, self._time_out().more)
        if self._lease.refused:
            return self._lost(error)
        if stopping or _is_interruption(error):
            self._settle(
                lambda view, turn: change(view, update=(turn, schedule.abandoned(turn, view)))
            )
            return Ending(error, more=False)
        if error:
            return self._fail(error, needs_operator=False)
        head = self._settle(lambda view, turn: change(view, remove=turn, remember=True))
        if head is None:
            return self._lost(None)
        notify_turn(signals.turn_finished, self._channel, self._turn)
        return Ending(None, more=head.unfinished > 0)

    def _time_out(self) -> Ending:
        return self._fail(self._lease.timeout_error(), needs_operator=True)

    def _fail(self, error: BaseException, *, needs_operator: bool) -> Ending:
        def fail(view: View, turn: Turn) -> Change:
            failed = schedule.failed(turn, view, self._rules, error, needs_operator=needs_operator)
            return change(view, update=(turn, failed))

        if (head := self._settle(fail)) is None:
            return self._lost(error)
        notify_turn(signals.turn_failed, self._channel, self._turn, error=error)
        return Ending(error, more=head.unfinished > 0)

    def _lost(self, error: BaseException | None) -> Ending:
        notify_turn(signals.lease_lost, self._channel, self._turn)
        return Ending(error, more=False)

    def _settle(self, build: Callable[[View, Turn], Change]) -> Head | None:
        """Commit the end of the turn, unless someone has taken it over."""

        def decide(view: View) -> tuple[Head | None, Change | None]:
            if view.turn is None or view.turn.owner != self._turn.owner:
                return None, None
            writes = build(view, view.turn)
            return writes.head, writes

        place, turn_id, view = self._turn.conversation, self._turn.id, self._claim.view
        for pause in _RETRY_PAUSES:
            try:
                return self._turns.transact(place, decide, turn_id, view=view)
            except StoreUnavailable:
                time.sleep(pause)
        return self._turns.transact(place, decide, turn_id)


def _is_interruption(error: BaseException | None) -> bool:
    """The process is stopping, or the store was away: no fault of the handler's."""
    return isinstance(error, StoreUnavailable | SystemExit | KeyboardInterrupt)

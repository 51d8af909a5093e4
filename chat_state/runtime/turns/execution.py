"""One run of one claimed turn, from its handler to the record of how it ended."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from chat_state import signals
from chat_state.exceptions import StoreUnavailable
from chat_state.process.callers import Caller, Overdue
from chat_state.runtime.events import Action, Message
from chat_state.runtime.handlers import Handler
from chat_state.runtime.lease import Lease
from chat_state.runtime.payloads import Payload
from chat_state.runtime.setup import Setup
from chat_state.runtime.steps.log import StepLog
from chat_state.runtime.thread import Speaker, Thread
from chat_state.runtime.turns import transitions
from chat_state.runtime.turns.wrapper import notify_turn
from chat_state.stores.records import Change, Head, Snapshot, Turn, TurnContents

# The handler has run, and would run again if its end went unrecorded. That is worth a short
# wait for the store; the first retry only replaces a connection that went stale meanwhile.
_RETRY_PAUSES = (0.0, 0.2, 0.8)


class Claim(NamedTuple):
    """A turn whose lease we hold, with the conversation as that commit left it."""

    turn: Turn
    snapshot: Snapshot
    payload: str | None
    """Known only if the same commit added the turn."""

    @classmethod
    def after(cls, before: Snapshot, writes: Change) -> "Claim":
        """The claim that committing ``writes`` makes."""
        [turn] = (turn for turn in writes.saved if turn.status == "running")
        after = Snapshot(before.conversation, before.clock, before.read_at, writes.head, turn=turn)
        return cls(turn, after, writes.payloads.get(turn.id))


class Ending(NamedTuple):
    """How an attempt ended."""

    error: BaseException | None
    more: bool
    """Whether we should go on with the conversation's other turns."""


class Attempt:
    """Holds a claim's lease from when it is made, runs the handler, and commits the ending."""

    def __init__(self, setup: Setup, claim: Claim, on_hang: Callable[["Attempt"], None]) -> None:
        """If the handler outruns its time and blocks, a new thread calls ``on_hang``."""
        self._setup, self._claim, self.turn = setup, claim, claim.turn
        self._turns = setup.turns
        self._lease = Lease(setup.store, setup.rules, claim.turn)
        self._lease.keep(lambda: on_hang(self))

    async def run(self, caller: Caller, *, own: bool) -> Ending:
        """``own``: it is the caller's turn, which the caller's cancellation may therefore stop."""
        try:
            error = await self._handle(caller, own)
            left_hanging = isinstance(error, asyncio.CancelledError) and not own
            stopping = left_hanging and caller.cancellation is not None
            return await caller.store(self._end, error, stopping)
        finally:
            self._lease.stop()

    def time_out(self) -> Ending:
        """Fail the turn for having outrun ``turn_timeout``."""
        return self._fail(self._lease.timeout_error(), needs_operator=True)

    async def _handle(self, caller: Caller, own: bool) -> BaseException | None:
        try:
            handler, thread, subject, log = await caller.store(self._begin)
            left = self._lease.time_left()
            await caller.user(handler, thread, subject, timeout=left, shield=not own)
            if log.earlier:
                await caller.store(log.succeed)
        except GeneratorExit:
            raise
        except Overdue:
            return self._lease.timeout_error()
        except BaseException as error:
            return error
        return None

    def _begin(self) -> tuple[Handler, Thread, Message | Action, StepLog]:
        turn, payload = self.turn, self._claim.payload
        notify_turn(signals.turn_started, self._setup, turn)
        contents = TurnContents(payload, {}) if payload else self._lease.contents()
        stored = Payload.unpack(contents.payload)
        speaker = Speaker(stored.user_id, stored.event.actor, stored.event.platform)
        log = StepLog(self._lease, contents.steps)
        thread = Thread(self._setup, turn.conversation, speaker, log)
        if isinstance(stored.subject, Message):
            thread.transcript.append(stored.subject.text, role="user")
        return self._setup.handlers.find(stored.subject), thread, stored.subject, log

    def _end(self, error: BaseException | None, stopping: bool) -> Ending:
        if self._lease.time_left() <= 0:
            return Ending(error, self.time_out().more)
        if self._lease.refused:
            return self._lost(error)
        if stopping or _is_interruption(error):
            self._commit(transitions.abandon)
            return Ending(error, more=False)
        if error:
            return self._fail(error, needs_operator=False)
        if (head := self._commit(transitions.finish)) is None:
            return self._lost(None)
        notify_turn(signals.turn_finished, self._setup, self.turn)
        return Ending(None, more=head.unfinished > 0)

    def _fail(self, error: BaseException, *, needs_operator: bool) -> Ending:
        def fail(snapshot: Snapshot, turn: Turn) -> Change:
            rules = self._setup.rules
            return transitions.fail(snapshot, rules, turn, error, needs_operator=needs_operator)

        if (head := self._commit(fail)) is None:
            return self._lost(error)
        notify_turn(signals.turn_failed, self._setup, self.turn, error=error)
        return Ending(error, more=head.unfinished > 0)

    def _lost(self, error: BaseException | None) -> Ending:
        notify_turn(signals.lease_lost, self._setup, self.turn)
        return Ending(error, more=False)

    def _commit(self, transition: Callable[[Snapshot, Turn], Change]) -> Head | None:
        """Commit the end of the turn, unless someone has taken it over."""

        def decide(snapshot: Snapshot) -> tuple[Head | None, Change | None]:
            if snapshot.turn is None or snapshot.turn.owner != self.turn.owner:
                return None, None
            writes = transition(snapshot, snapshot.turn)
            return writes.head, writes

        conversation, turn_id, earlier = self.turn.conversation, self.turn.id, self._claim.snapshot
        for pause in _RETRY_PAUSES:
            try:
                return self._turns.transact(conversation, decide, turn_id, earlier=earlier)
            except StoreUnavailable:
                time.sleep(pause)
        return self._turns.transact(conversation, decide, turn_id)


def _is_interruption(error: BaseException | None) -> bool:
    """The process is stopping, or the store was away: no fault of the handler's."""
    return isinstance(error, StoreUnavailable | SystemExit | KeyboardInterrupt)

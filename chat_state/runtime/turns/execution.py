"""One run of one claimed turn, from its handler to how it ended."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple, Protocol

from chat_state import signals
from chat_state.process.callers import Caller, Stopped
from chat_state.process.shutdown import shutdown
from chat_state.runtime import telemetry
from chat_state.runtime.claimed_state import ClaimedState
from chat_state.runtime.events import Message, Speaker
from chat_state.runtime.handlers import Handler
from chat_state.runtime.lease import Lease
from chat_state.runtime.payloads import Payload, Subject
from chat_state.runtime.retention import note_activity
from chat_state.runtime.setup import Setup
from chat_state.runtime.steps.log import StepLog
from chat_state.runtime.thread import Thread
from chat_state.runtime.thread_transcript import record_incoming
from chat_state.runtime.turns.dependents import merged_into, with_earlier
from chat_state.runtime.turns.ending import RELEASED, Conclusion, Ending, Fate, fate_of
from chat_state.runtime.turns.scheduler import Scheduler
from chat_state.runtime.turns.wrapper import notify_turn
from chat_state.stores.opening import as_stored
from chat_state.stores.records import Change, Conversation, Opened, Snapshot, Turn, TurnContents
from chat_state.stores.storage import lease_lost

_Begun = tuple[Handler, Thread, Subject, StepLog]


class Claim(NamedTuple):
    """A turn whose lease we hold, with the conversation as that commit left it."""

    turn: Turn
    snapshot: Snapshot
    payload: str | None
    """Known only if the same commit added the turn."""
    has_entry: bool = False
    """Whether that commit appended its message to the transcript."""
    state: ClaimedState | None = None

    @classmethod
    def after(cls, before: Snapshot, writes: Change) -> "Claim":
        """The claim that committing ``writes`` makes."""
        [turn] = (turn for turn in writes.saved if turn.status == "running")
        after = Snapshot(
            before.conversation,
            before.clock,
            before.read_at,
            writes.head,
            turn=turn,
            is_assumed=before.is_assumed,
        )
        return cls(turn, after, writes.payloads.get(turn.id))

    def opened(self, opened: Opened, *, is_alone: bool) -> "Claim":
        """With what the store said as it committed. ``is_alone``: no other turn can run now."""
        clock, turn = opened.clock, as_stored(self.turn, opened.clock)
        head = as_stored(
            self.snapshot.head, clock, trail=opened.trail, expires_at=opened.expires_at
        )
        snapshot = Snapshot(turn.conversation, clock, monotonic(), head, turn=turn)
        is_known = is_alone and opened.knows_state
        state = ClaimedState(turn.conversation.id, opened.state) if is_known else None
        return Claim(turn, snapshot, self.payload, opened.has_entry, state)


class GoesOn(Protocol):
    """What an attempt needs of its conversation's runner."""

    def hand_over(self) -> None:
        """Go on in the background."""

    def wake_for_timer(self) -> None:
        """A timer has been set."""


def make_thread(
    setup: Setup,
    conversation: Conversation,
    speaker: Speaker,
    log: StepLog,
    wake: Callable[[], None],
    subject: Subject | None = None,
) -> Thread:
    """A thread, with the engine's part in it."""
    scheduler = Scheduler(setup, conversation, speaker, log, wake)
    return Thread(setup, conversation, speaker, log, scheduler, subject)


class Attempt:
    """Holds a claim's lease from when it is made, runs the handler, and commits the ending."""

    def __init__(self, setup: Setup, claim: Claim, runner: GoesOn) -> None:
        self._setup, self.claim, self.turn = setup, claim, claim.turn
        self._runner = runner
        self._caller: Caller | None = None
        self._payload: Payload | None = None
        self._begun: _Begun | Exception | None = None
        self.has_started = False
        self.lease = Lease(setup.store, setup.rules, claim.turn)
        shutdown.running.add(self)

    @property
    def is_attended(self) -> bool:
        """Whether the caller whose event it is still waits for it."""
        return self._caller is not None and not self._caller.has_left

    def begin_here(self) -> None:
        """Prepare the handler's call in this thread, which saves an async caller a hop."""
        try:
            self._begun = self._begin()
        except Exception as error:
            self._begun = error

    async def run(self, caller: Caller, *, own: bool = False) -> Ending:
        """``own``: it is the turn of this caller's event."""
        self._caller, self.has_started = caller if own else None, True
        try:
            error = await self._handle(caller)
        except GeneratorExit:
            self.lease.close()
            shutdown.running.discard(self)
            raise
        # We pass no cancellation on to a handler, so it reaches both only as their loop closes.
        if isinstance(error, asyncio.CancelledError) and caller.cancellation:
            await caller.store(self.release)
            return Ending(error, more=False)
        return await caller.store(self.end, error)

    def end(self, error: BaseException | None = None) -> Ending:
        """Commit what follows from the handler's error, or from its having outrun its time."""
        fate = fate_of(self._setup, self.lease, error)
        return self._conclude(fate.about(self._payload and self._payload.event))

    def release(self) -> None:
        """Give the turn back unfinished, at no cost to it."""
        self.lease.mark_lost()
        self._conclude(RELEASED)
        self._runner.hand_over()

    def _conclude(self, fate: Fate) -> Ending:
        try:
            conclusion = Conclusion(self._setup, self.lease, fate)
            return conclusion.commit(self.claim.snapshot, if_late=self._runner.hand_over)
        finally:
            shutdown.running.discard(self)

    async def _handle(self, caller: Caller) -> BaseException | None:
        try:
            begun = self._begun or await caller.store(self._begin)
            if isinstance(begun, Exception):
                raise begun
            handler, thread, subject, log = begun
            try:
                with telemetry.attempt(self.turn, self._payload.trace if self._payload else ""):
                    if hook := self._setup.handlers.hook_for(subject):
                        await caller.user(hook, thread)
                    await caller.user(handler, thread, subject, leash=self.lease)
            finally:
                self.lease.stop_clock()
            if log.earlier:
                await caller.store(log.succeed)
        except GeneratorExit:
            raise
        except Stopped:
            return lease_lost(self.lease.fence)
        except BaseException as error:
            return error
        return None

    def _begin(self) -> _Begun:
        turn, payload = self.turn, self.claim.payload
        notify_turn(signals.turn_started, self._setup, turn)
        self.lease.call(lambda: note_activity(self._setup, turn.conversation))
        contents = TurnContents(payload, {}) if payload else self.lease.contents()
        merged = self.lease.call(lambda: merged_into(self._setup.turns, turn))
        self._payload = stored = with_earlier(Payload.unpack(contents.payload), merged)
        log, subject = StepLog(self.lease, contents.steps), stored.subject(turn.conversation.key)
        log.claimed_state = self.claim.state
        speaker = Speaker(stored.user_id, stored.event.actor, stored.event.platform)
        thread = make_thread(self._setup, turn.conversation, speaker, log, self._on_timer, subject)
        if isinstance(subject, Message):
            record_incoming(thread.transcript, subject, merged, is_done=self.claim.has_entry)
        return self._setup.handlers.find(subject), thread, subject, log

    def _on_timer(self) -> None:
        # Unless turns overlap, no timer can fire before this turn's end, which sees to the wake.
        if self._setup.rules.mode == "parallel":
            self._runner.wake_for_timer()

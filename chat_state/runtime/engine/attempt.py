"""One run of one claimed turn: its handler, and the commit of how that ended."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from chat_state import signals, telemetry
from chat_state.exceptions import OverBudget, StoreUnavailable
from chat_state.internals import running_loop
from chat_state.log import logger
from chat_state.process import turn_context
from chat_state.process.offload import install_turn_executor
from chat_state.process.threads import helper_pool
from chat_state.process.turn_connections import TurnConnections
from chat_state.process.user_code import Stopped, call_user
from chat_state.process.waiting import Caller, in_greenlet
from chat_state.runtime import events
from chat_state.runtime.effects import Effects
from chat_state.runtime.effects import lease as leases
from chat_state.runtime.effects.base import Context
from chat_state.runtime.effects.log import StepLog
from chat_state.runtime.engine import dependents, opening
from chat_state.runtime.engine.claims import Claim, retake_if_late
from chat_state.runtime.engine.ending import Ending, judge, settle
from chat_state.runtime.engine.renewal import Renewals
from chat_state.runtime.engine.suspects import suspects
from chat_state.runtime.events.click import ClickPayload
from chat_state.runtime.events.payload import Payload
from chat_state.runtime.setup import Setup
from chat_state.runtime.thread import Thread
from chat_state.stores.chat.fences import lease_lost
from chat_state.stores.chat.swap import CompareAndSwap
from chat_state.stores.outages import retry_on_outage
from chat_state.stores.records import Snapshot, TurnContents

# An ending that the store has not taken after this long is left to the next claim.
_LONG_PATIENCE = 24 * 3600


class Attempt:
    """One run of a claimed turn. Its lease is renewed until its ending is committed."""

    def __init__(self, setup: Setup, claim: Claim) -> None:
        self.setup, self.claim, self.turn = setup, claim, claim.turn
        self.lease = leases.Lease(setup, claim.turn)
        self.waiting_caller: Caller | None = None
        """The request or the task that waits for this turn as its own, if any."""
        self.late_commit: Future[Ending] | None = None
        """The ending's commit, retried in a thread of its own if the store was unavailable."""
        self._payload: Payload | None = None
        self._thread: Thread | Exception | None = None
        self._renewals = Renewals.of(setup.store)
        suspects.add(self.lease)
        if self.lease.needs_renewal:
            self._renewals.add(self.lease)

    # Running

    def _prepare(self) -> None:
        """Read the turn and make its thread, unless that has been done."""
        try:
            if self._thread is None:
                self._thread = self._make_thread()
        except Exception as error:
            self._thread = error

    def has_async_handler(self) -> bool:
        """Whether the turn's handler is async. This prepares the attempt, to find out."""
        self._prepare()
        return bool(self._payload and self.setup.handlers.is_async(self._payload.handler_names))

    def handle(self, *, own_connections: bool) -> BaseException | None:
        """Call the handler, and give its error."""
        try:
            self._prepare()
            if isinstance(thread := self._thread, Exception):
                raise thread
            assert thread and self._payload
            if events.kind_of(self.turn).only_writes_entry:
                return None
            handler = self.setup.handlers.find(self._payload.handler_names)
            if own_connections:
                handler = self._with_own_connections(handler)
            # A stopped handler must not touch a request's connections once that has moved on.
            waits_if_stopped = not (own_connections or in_greenlet())
            self._call_handler(handler, thread, self._payload, waits_if_stopped)
            if thread.effects.log.unreached:
                thread.effects.undo_abandoned()
        except GeneratorExit:
            self._stop_renewing()
            raise
        except Stopped:
            return lease_lost(self.lease.fence)
        except BaseException as error:
            return error
        return None

    def _with_own_connections(self, handler: Callable[..., object]) -> Callable[..., object]:
        if loop := running_loop():
            install_turn_executor(loop)
        return TurnConnections(self.lease.seconds, self.lease.stopped.done).given_to(handler)

    def _make_thread(self) -> Thread:
        setup, turn, lease = self.setup, self.turn, self.lease
        retake_if_late(setup, lease, self.claim)
        suspects.record_blame_if_killed(setup, lease)
        setup.notify_turn(signals.turn_started, turn)
        if turn.deaths:
            message = "Turn %s of channel %r starts again. Workers lost so far: %d"
            logger.warning(message, turn.public_id, setup.name, turn.deaths)
        lease.call(lambda: setup.note_activity(turn.conversation))
        contents = TurnContents(self.claim.payload, {}) if self.claim.payload else lease.contents()
        merged = lease.call(lambda: dependents.merged_into(lease.storage.turns, turn))
        earlier = dependents.payloads_in(merged, turn)
        self._payload = payload = events.unpack(contents.payload).with_earlier(earlier)
        log = StepLog(lease, contents.steps, [each.steps for each in merged.values()])
        effects = Effects(Context(setup, turn.conversation, payload.speaker, log), payload)
        if self.claim.has_message_entry:
            effects.entries.skip_message()
        else:
            by_turn = dict(zip(merged, earlier, strict=True))
            opening.write_in_attempt(effects, turn, payload, by_turn)
        return Thread(effects)

    def _call_handler(
        self,
        handler: Callable[..., object],
        thread: Thread,
        payload: Payload,
        waits_if_stopped: bool,
    ) -> None:
        try:
            with telemetry.attempt(self.turn, payload.trace), turn_context.cleared():
                if payload.decides_approval:
                    thread.replies.show_decision()
                call_user(
                    handler,
                    thread,
                    payload.subject,
                    limit=self.lease,
                    waits_if_stopped=waits_if_stopped,
                )
                if thread.effects.showing.pending:
                    thread.reply("")
        except OverBudget as error:
            if payload.is_message or isinstance(payload, ClickPayload):
                thread.replies.tell_of_budget(error)
            raise
        finally:
            self.lease.stop_clock()

    # Ending

    def end(self, error: BaseException | None) -> Ending:
        """Commit what follows from the handler's error, or from its having outrun its time."""
        return self._commit(judge(self.setup, self.lease, error))

    def release(self) -> Ending:
        """Put the turn back in the queue unfinished, without counting a failure."""
        self.lease.stop()
        return self._commit(Ending("released"))

    def _commit(self, ending: Ending) -> Ending:
        decide = partial(settle, self.setup, self.lease, ending)
        swap = CompareAndSwap(
            self.lease.storage.turns, self.turn.conversation, decide, self.turn.id
        )
        # The claim's snapshot saves a load, but a failure may need to know of the subscription.
        claimed = self.claim.snapshot
        is_enough = ending.result != "failed" or claimed.head.unfinished == 1
        try:
            patience = 0 if self.lease.outage else leases.PATIENCE
            return self._try_commit(swap, claimed if is_enough else None, patience)
        except StoreUnavailable as error:
            logger.warning("The end of turn %s waits for its store: %s", self.turn.id, error)
            self.late_commit = helper_pool.start(partial(self._keep_trying, swap))
            return ending
        except BaseException:
            self._stop_renewing()
            raise

    def _keep_trying(self, swap: CompareAndSwap[Ending]) -> Ending:
        self.lease.saw_outage = True
        try:
            return retry_on_outage(lambda: self._try_commit(swap, None, 0), _LONG_PATIENCE)
        finally:
            self._stop_renewing()

    def _try_commit(
        self, swap: CompareAndSwap[Ending], earlier: Snapshot | None, patience: float
    ) -> Ending:
        if isinstance(self._thread, Thread):
            self._thread.effects.steps.save_unsaved(self.lease)
        ending = swap.run(earlier, patience)
        self._stop_renewing()
        self._announce(ending)
        return ending

    def _announce(self, ending: Ending) -> None:
        notify, error = partial(self.setup.notify_turn, turn=self.turn), ending.error
        if ending.result == "finished":
            notify(signals.turn_finished)
        elif ending.result == "retrying":
            notify(signals.turn_retrying, error=error, pause=ending.pause.usual)
        elif ending.result == "failed":
            notify(signals.turn_failed, error=error, event=self._payload and self._payload.event)
        elif ending.result != "released":
            notify(signals.lease_lost)

    def _stop_renewing(self) -> None:
        self.lease.stop_clock()
        self._renewals.remove(self.lease)
        suspects.remove(self.lease)
        # The flag's callbacks refer to this attempt, and would keep the whole turn in memory until
        # a garbage collection.
        self.lease.overrun.forget_callbacks()

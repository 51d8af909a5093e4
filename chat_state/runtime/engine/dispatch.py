"""``Channel.dispatch``: record the event, then run it or wake someone who will."""

from functools import cached_property, partial
from typing import get_args

from django.dispatch import Signal

from chat_state import signals
from chat_state.exceptions import InvalidValue, QueueFull
from chat_state.process.testing import in_isolated_test
from chat_state.process.user_code import call_user
from chat_state.runtime.effects import outbox
from chat_state.runtime.engine import relay, workers
from chat_state.runtime.engine.admission import Admission, NeedsAnswer, UserCallable, Verdict
from chat_state.runtime.engine.attempt import Attempt
from chat_state.runtime.engine.claims import Claim, lease_terms, starts_on_arrival
from chat_state.runtime.engine.isolation import may_start
from chat_state.runtime.engine.reservations import Reservation
from chat_state.runtime.engine.runner import Runner
from chat_state.runtime.events.kinds import Event
from chat_state.runtime.events.payload import Outcome
from chat_state.runtime.policy.rules import Overlap
from chat_state.runtime.setup import Setup
from chat_state.stores.chat.swap import CommitUnknown
from chat_state.stores.records import Conversation, Snapshot

_SIGNALS: dict[Outcome | None, Signal] = {
    Outcome.DUPLICATE: signals.event_duplicate,
    Outcome.DROPPED: signals.event_dropped,
}


class Dispatch:
    def __init__(self, setup: Setup, event: Event) -> None:
        self._setup, self._event = setup, event
        self._admission = Admission(setup, event)
        self._admission.check_handler()
        self._attempt: Attempt | None = None
        """The attempt at the event's own turn, if the caller is to run it."""
        self._reservation: Reservation | None = None

    @cached_property
    def _runner(self) -> Runner:
        """The runner, made lazily: admission may move the turn to another conversation."""
        return Runner(self._setup, self._admission.conversation, self._admission.turn_id)

    def run(self) -> Outcome:
        """Admit the event, get its conversation going, and say what became of it."""
        try:
            return self._run()
        finally:
            if self._reservation:
                self._reservation.note_return()

    def _run(self) -> Outcome:
        verdict = self._admit(None)
        while isinstance(verdict, NeedsAnswer):
            self._admission.answers[verdict.ask] = self._ask(verdict.ask)
            verdict = self._admit(verdict.snapshot)

        if self._attempt:
            self._runner.run_and_proceed(self._attempt)
        elif verdict.claim:
            pass  # The turn has started in the background.
        elif verdict.runnable and self._setup.delivery.runs_in_caller():
            self._runner.proceed()
        elif verdict.needs_wake:
            self._runner.proceed(verdict.next_turn)

        if verdict.outcome is None:
            raise QueueFull(
                f"The conversation has {self._setup.rules.max_pending} waiting turns, which is "
                f"max_pending of channel {self._setup.name!r}. The event was not recorded."
            )
        own = self._runner.own
        if not (own and verdict.outcome == Outcome.QUEUED and self._setup.delivery.answers_caller):
            return verdict.outcome
        if own.runs_again:
            return Outcome.QUEUED
        if own.error is not None:
            raise own.error
        return Outcome.HANDLED

    def _admit(self, earlier: Snapshot | None) -> Verdict | NeedsAnswer:
        setup = self._setup
        workers.start(setup)
        with setup.delivery.may_claim(needs_thread=not setup.handlers.are_all_async) as has_room:
            may_claim = has_room and starts_on_arrival(setup) and may_start()
            try:
                verdict = self._admission.admit(lease_terms(setup) if may_claim else None, earlier)
            except CommitUnknown as unknown:
                self._runner.release_unconfirmed(getattr(unknown.result, "claim", None))
                raise
            if isinstance(verdict, Verdict) and verdict.claim:
                self._begin(verdict.claim)
        if isinstance(verdict, Verdict) and verdict.deferred:
            self._admit_after_commit(*verdict.deferred)
        elif isinstance(verdict, Verdict):
            is_left_unclaimed = verdict.runnable and not verdict.claim
            if is_left_unclaimed and setup.delivery.needs_auto_resume and not in_isolated_test():
                self._reservation = Reservation(setup, self._admission.conversation)
            if signal := _SIGNALS.get(verdict.outcome):
                about = {"conversation": self._event.conversation, "event": self._event}
                self._setup.notify(signal, turn_id=self._admission.turn_id, **about)
        return verdict

    def _admit_after_commit(self, item: outbox.Item, snapshot: Snapshot) -> None:
        setup, conversation = self._setup, self._admission.conversation
        admit, go_on = (
            partial(relay.admit_item, setup, snapshot),
            partial(_proceed, setup, conversation),
        )
        user_id = self._admission.answers.get(UserCallable.USER)
        outbox.after_commit(setup, conversation, user_id, item, admit, go_on)

    def _begin(self, claim: Claim) -> None:
        if self._setup.delivery.answers_caller:
            self._attempt = self._runner.begin(claim)
        else:
            worker = Runner(self._setup, self._admission.conversation)
            worker.start(worker.begin(claim))

    def _ask(self, ask: UserCallable) -> str | None:
        setup, on_overlap = self._setup, self._setup.rules.on_overlap
        if ask is UserCallable.OVERLAP and on_overlap:
            answer = call_user(on_overlap, self._event.conversation, self._event)
            if answer not in get_args(Overlap):
                raise InvalidValue(
                    f"on_lock_conflict must return 'drop', 'force' or 'queue', not {answer!r}."
                )
            return str(answer)
        return (setup.user_of if ask is UserCallable.USER else setup.tenant_of)(self._event)


def _proceed(setup: Setup, conversation: Conversation, verdict: Verdict | None) -> None:
    Runner(setup, conversation).proceed(verdict and verdict.next_turn)

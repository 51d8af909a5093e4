"""``Channel.dispatch``: record the event, then run it or wake someone who will."""

from typing import TYPE_CHECKING

from django.dispatch import Signal

from chat_state import signals
from chat_state.exceptions import InvalidValue, QueueFull
from chat_state.process.callers import Caller
from chat_state.process.transactions import open_transactions
from chat_state.runtime.admission import Admission, Ask, Verdict
from chat_state.runtime.attempt import Attempt
from chat_state.runtime.events import Event, Outcome, optional_identifier
from chat_state.runtime.lease import lease_length
from chat_state.runtime.notify import notify
from chat_state.runtime.runner import Runner
from chat_state.stores.records import View

if TYPE_CHECKING:
    from chat_state.runtime.channel import Channel

_SIGNALS: dict[object, Signal] = {
    Outcome.DUPLICATE: signals.event_duplicate,
    Outcome.DROPPED: signals.event_dropped,
}


class Dispatch:
    def __init__(self, channel: "Channel", event: Event) -> None:
        self._channel, self._event = channel, event
        self._admission = admission = Admission(channel, event)
        self._runner = Runner(channel, admission.conversation, admission.turn_id)

    async def run(self, caller: Caller) -> Outcome:
        verdict, attempt = await caller.store(self._admit, None)
        while isinstance(question := verdict.result, Ask):
            self._admission.answers[question] = await self._ask(caller, question)
            verdict, attempt = await caller.store(self._admit, verdict.view)

        if (
            await self._runner.run(caller, attempt, verdict.payload)
            if attempt
            else verdict.runnable
        ):
            await self._runner.proceed(caller)

        if not isinstance(verdict.result, Outcome):
            raise QueueFull(
                f"The conversation has {verdict.view.head.waiting} waiting turns, which is "
                f"max_pending of channel {self._channel.name!r}. The event was not recorded."
            )
        own = self._runner.own
        if own is None or verdict.result != Outcome.QUEUED or self._channel.delivery != "inline":
            return verdict.result
        if own.error:
            raise own.error
        return Outcome.HANDLED

    def _admit(self, view: View | None) -> tuple[Verdict, Attempt | None]:
        channel, admission = self._channel, self._admission
        # The handler must see what the caller is about to commit, and hold none of its locks.
        deferred = bool(open_transactions())
        runs_here = channel.delivery == "inline" and not deferred
        lease = lease_length(admission.store, channel.config.rules) if runs_here else None
        verdict = admission.admit(lease, view)
        if signal := _SIGNALS.get(verdict.result):
            about = {"conversation": self._event.conversation, "turn_id": admission.turn_id}
            notify(signal, channel, event=self._event, **about)
        if deferred and verdict.runnable:
            self._runner.proceed_on_commit()
            return verdict._replace(runnable=False), None
        return verdict, self._runner.attempt(verdict.claim) if verdict.claim else None

    async def _ask(self, caller: Caller, question: Ask) -> str | None:
        identify, on_overlap = self._channel.identify_user, self._channel.config.rules.on_overlap
        if question is Ask.OVERLAP and on_overlap:
            answer = await caller.user(on_overlap, self._event.conversation, self._event)
            if answer not in ("drop", "force"):
                raise InvalidValue(
                    f"on_lock_conflict must return 'drop' or 'force', not {answer!r}."
                )
            return str(answer)
        assert callable(identify)
        return optional_identifier(
            await caller.user(identify, self._event), "identify_user's result"
        )

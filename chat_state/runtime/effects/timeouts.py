"""The timer that decides an approval if nobody clicks."""

from typing import NamedTuple

from chat_state import telemetry
from chat_state.runtime.effects.actions import Actions
from chat_state.runtime.effects.base import Context, Effect
from chat_state.runtime.effects.log import Record
from chat_state.runtime.events.click import Click, ClickPayload
from chat_state.runtime.events.decisions import open_action, timeout_id
from chat_state.runtime.events.terms import Terms, with_terms
from chat_state.stores.changes import change
from chat_state.stores.ids import digest
from chat_state.stores.records import Change, Snapshot, StoredAction, Turn


class Timeout(NamedTuple):
    action_id: str
    seconds: float


class Timeouts(Effect[Timeout]):
    """Schedules approvals' timeouts. An approval has at most one, which no rerun moves."""

    kind = "timeout"

    def __init__(self, context: Context, actions: Actions) -> None:
        super().__init__(context)
        self._actions = actions

    def identify(self, request: Timeout) -> str:
        return digest(timeout_id(request.action_id), "scheduled")

    def apply(self, request: Timeout, call: str) -> Record:
        def transition(snapshot: Snapshot) -> Change | None:
            action = snapshot.action
            terms = action and action.expires_at > snapshot.clock and Terms.unpack(action.terms)
            if not (action and terms):
                return None
            now = snapshot.now()
            timer = Turn(
                self._conversation,
                timeout_id(action.id),
                "pending",
                ready_at=now + request.seconds,
                kind="timeout",
                user_ref=action.user_ref,
                subject_ref=action.user_ref,
                queued_at=now,
                tenant=self._log.tenant,
            )
            # The action must outlast its timeout, or there would be nothing left to decide.
            expires_at = now + request.seconds + self._setup.rules.action_retention
            return change(
                snapshot,
                put=[(snapshot.turn, timer, self._payload(action, terms))],
                actions=[with_terms(action, times_out=True)._replace(expires_at=expires_at)],
            )

        record = self._log.record(self.kind, call, action=request.action_id)
        self._change_turns(transition, record, timeout_id(request.action_id), request.action_id)
        self._wake_for_timer()
        return record

    def undo(self, record: Record) -> None:
        """Remove the timeout's timer, and let an abandoned approval expire at that time instead.

        Its buttons may be on a screen, so they work until then. The expiry calls no handler.
        """

        def transition(snapshot: Snapshot) -> Change | None:
            timer, action = snapshot.turn, open_action(snapshot)
            terms = action and Terms.unpack(action.terms)
            # An interrupted turn's approval keeps its timeout, unless this turn has asked for the
            # approval again.
            if not timer or (record.get("inherited") and not (terms and terms.siblings)):
                return None
            is_abandoned = action and action.id not in self._actions.made
            limited = action and is_abandoned and action._replace(expires_at=timer.ready_at or 0)
            return change(snapshot, forget=[timer], actions=[limited] if limited else [])

        if action_id := record.get("action"):
            withdrawal = self._log.withdraw(record)
            self._change_turns(transition, withdrawal, timeout_id(action_id), action_id)

    def _payload(self, action: StoredAction, terms: Terms) -> str:
        click = Click(
            id=action.id,
            token="timed out",
            conversation=self._conversation.key,
            actor=terms.actor,
            platform=terms.platform or "web",
        )
        return ClickPayload(
            event=click,
            user_id=terms.user_id,
            inherited_context=terms.context,
            trace=telemetry.current_trace(),
            name=action.name,
            data=terms.data,
            timed_out=True,
        ).pack()

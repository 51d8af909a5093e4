"""What a thread does to its conversation's later turns: timers, timeouts and revoked actions."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from django.conf import settings

from chat_state.exceptions import InvalidValue
from chat_state.runtime import actions, telemetry, tokens
from chat_state.runtime.events import Action, Click, Speaker, Timer, optional_identifier
from chat_state.runtime.payloads import Payload
from chat_state.runtime.setup import Setup
from chat_state.runtime.steps.log import StepLog
from chat_state.runtime.turns import transitions
from chat_state.stores.arguments import Duration, check_key, seconds
from chat_state.stores.codec import encode
from chat_state.stores.ids import digest
from chat_state.stores.records import Change, Conversation, Fence, Kind, Snapshot, Step, Turn

Transition = Callable[[Snapshot], Change | None]


class Scheduler:
    """One thread object's. Each write is a step, which a rerun repeats only if it differs."""

    def __init__(
        self,
        setup: Setup,
        conversation: Conversation,
        speaker: Speaker,
        log: StepLog,
        wake: Callable[[], None],
    ) -> None:
        self._setup, self._conversation, self._speaker = setup, conversation, speaker
        self._log, self._wake = log, wake
        self._written: set[str] = set()
        """The timers that this attempt has changed, whose earlier steps are stale."""
        log.on_success.append(self._withdraw_abandoned)

    def schedule(
        self, name: str, data: Any, after: Duration | None, at: datetime | None, key: object
    ) -> None:
        """For ``Thread.schedule``."""
        when, meaning = _when(after, at), digest(encode(data), repr((after, at)))
        name, key = check_key(name, "A timer's name"), optional_identifier(key, "key")
        timer = Timer(
            name=name,
            data=data,
            key=key,
            conversation=self._conversation.key,
            actor=self._speaker.actor,
            platform=self._speaker.platform or "web",
        )
        timer_id = self._timer_id(name, key)
        self._change_timer(timer_id, meaning, self._scheduling(timer_id, "timer", timer, when))

    def unschedule(self, name: str, key: object) -> None:
        """For ``Thread.unschedule``."""
        timer_id = self._timer_id(
            check_key(name, "A timer's name"), optional_identifier(key, "key")
        )
        self._change_timer(timer_id, "", _removing)

    def time_out(self, name: str, data: Any, token: str, timeout: float) -> None:
        """Have this approval decided by nobody, unless a click comes first."""
        timer_id = actions.timeout_id(action_id := self._action_id(token))
        if (step_id := digest(timer_id, "scheduled")) in self._log.earlier:
            return
        click = Click(
            id=action_id,
            token="timed out",
            conversation=self._conversation.key,
            actor=self._speaker.actor,
            platform=self._speaker.platform or "web",
        )
        action = Action(name=name, data=data, choice=None, actor=None, click=click, timed_out=True)
        scheduling = self._scheduling(timer_id, "timeout", action, _when(timeout, None))
        self._commit(scheduling, self._log.step(step_id, "timeout"), timer_id)
        self._wake()

    def revoke(self, token: str) -> bool:
        """For ``Thread.revoke``."""

        def revoking(snapshot: Snapshot) -> Change | None:
            action = actions.open_action(snapshot)
            terms = action and actions.Terms.unpack(action.terms)
            is_its_token = terms and digest(token) in terms.choices
            return transitions.revoke(snapshot, action) if action and is_its_token else None

        action_id = self._action_id(check_key(token, "token"))
        if (step_id := self._log.next_id(f"revoke {action_id}")) in self._log.earlier:
            return True
        return self._commit(revoking, self._log.step(step_id, "revoke"), action_id=action_id)

    def note_posted(self, token: str, posted: Any) -> None:
        """Keep with an action where its buttons are."""

        def noting(snapshot: Snapshot) -> Change | None:
            action = snapshot.action
            if action is None or action.conversation.id != self._conversation.id:
                return None
            return transitions.amend(snapshot, actions.with_terms(action, posted=posted))

        self._commit(noting, None, action_id=self._action_id(token))

    def posted(self, action: Action) -> Any:
        """What ``note_posted`` has kept with the action."""
        id_ = action.click.id if action.timed_out else self._action_id(action.click.token)
        snapshot = self._log.read(lambda: self._setup.turns.load(self._conversation, "", id_))
        terms = snapshot.action and actions.Terms.unpack(snapshot.action.terms)
        return terms and terms.posted

    def _change_timer(self, timer_id: str, meaning: str, transition: Transition) -> None:
        call = self._log.next_id(f"timer {timer_id}")
        earlier = {
            id_: step for id_, step in self._log.of_kind("timer").items() if step["call"] == call
        }
        self._log.unreached -= earlier.keys()
        last = max(earlier.values(), key=lambda step: step["order"], default=None)
        if last and timer_id not in self._written:
            if last["meaning"] == meaning:
                return
            if last["meaning"]:  # If it is gone it has fired, and must not fire again.
                transition = _if_pending(transition)
        fields = {"call": call, "timer": timer_id, "meaning": meaning, "order": [self._log.attempt]}
        step = self._log.step(digest(call, str(self._log.attempt)), "timer", **fields)
        if self._commit(transition, step, timer_id):
            self._written.add(timer_id)
            self._wake()

    def _withdraw_abandoned(self) -> None:
        """A timer that only a failed attempt has set would not be there after a clean run."""
        steps = self._log.of_kind("timer")
        wanted = {step["timer"] for id_, step in steps.items() if id_ not in self._log.unreached}
        for step in steps.values():
            if step["meaning"] and step["timer"] not in wanted | self._written:
                record = step | {"meaning": "", "order": [self._log.attempt]}
                del record["step_kind"]
                undoing = self._log.step(
                    digest(step["call"], str(self._log.attempt)), "timer", **record
                )
                self._commit(_removing, undoing, step["timer"])

    def _scheduling(
        self, timer_id: str, kind: Kind, cause: Timer | Action, when: Callable[[Snapshot], float]
    ) -> Transition:
        user_ref = self._setup.scope.user_ref(user_id := self._speaker.user_id)
        subject = user_ref if kind == "timeout" else ""
        timer = Turn(
            self._conversation,
            timer_id,
            "pending",
            kind=kind,
            user_ref=user_ref,
            subject_ref=subject,
        )
        payload = Payload(cause, user_id, trace=telemetry.current_trace()).pack()
        return lambda snapshot: transitions.schedule(snapshot, timer, payload, when(snapshot))

    def _commit(
        self, transition: Transition, step: Step | None, turn_id: str = "", action_id: str = ""
    ) -> bool:
        def write(fence: Fence | None) -> bool:
            def decide(snapshot: Snapshot) -> tuple[bool, Change | None]:
                writes = transition(snapshot)
                return bool(writes), writes and writes._replace(fence=fence)

            return self._setup.turns.transact(self._conversation, decide, turn_id, action_id)

        return self._log.write(write, step)

    def _timer_id(self, name: str, key: str | None) -> str:
        # With five parts, since an event's id has three, any of which a platform could send.
        return digest(self._conversation.id, "timer", name, "key", key or "")

    def _action_id(self, token: str) -> str:
        return tokens.action_id(self._setup.store.key_prefix, token)


def _removing(snapshot: Snapshot) -> Change | None:
    return snapshot.turn and transitions.forget(snapshot, snapshot.turn)


def _if_pending(transition: Transition) -> Transition:
    return lambda snapshot: snapshot.turn and transition(snapshot)


def _when(after: Duration | None, at: datetime | None) -> Callable[[Snapshot], float]:
    if (after is None) == (at is None):
        raise InvalidValue("Give a timer either after= or at=.")
    if after is not None:
        delay = seconds(after, "after", allow_zero=True)
        return lambda snapshot: snapshot.now() + delay
    if not isinstance(at, datetime) or (at.utcoffset() is None and settings.USE_TZ):
        raise InvalidValue("at must be a datetime with a time zone.")
    return lambda snapshot: at.timestamp()

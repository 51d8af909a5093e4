"""What an operator can do to a turn or an action."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from chat_state.process.callers import Caller
from chat_state.process.transactions import open_transactions
from chat_state.runtime import schedule
from chat_state.runtime.events import Event
from chat_state.runtime.payloads import Payload
from chat_state.runtime.runner import Runner
from chat_state.stores import StateStore
from chat_state.stores.arguments import check_key
from chat_state.stores.changes import change
from chat_state.stores.ids import is_digest
from chat_state.stores.records import Change, Conversation, Scope, Turn, View

if TYPE_CHECKING:
    from chat_state.runtime.channel import Channel


@dataclass(frozen=True)
class FailedTurn:
    turn_id: str
    conversation: str
    event: Event
    user_id: str | None
    attempt: int
    error: str
    """The traceback."""
    failed_at: datetime


def live_failures(store: StateStore, scope: Scope) -> Iterator[Turn]:
    now = store.now()
    return (turn for turn in store.storage.turns.failed(scope) if not turn.is_expired(now))


def failed(channel: "Channel") -> list[FailedTurn]:
    found = []
    for turn in live_failures(channel.store, channel.scope):
        if contents := channel.store.storage.turns.contents(turn.id):
            stored, when = Payload.unpack(contents.payload), turn.failed_at or 0
            about = (turn.id, turn.conversation.key, stored.event, stored.user_id, turn.attempt)
            found.append(FailedTurn(*about, turn.error, datetime.fromtimestamp(when, UTC)))
    return sorted(found, key=lambda turn: turn.failed_at)


def _change_failed(store: StateStore, scope: Scope, turn_id: str, *, keep: bool) -> Turn | None:
    def decide(view: View) -> tuple[Turn | None, Change | None]:
        turn = view.turn
        if turn is None or turn.status != "failed" or turn.is_expired(view.clock):
            return None, None
        if keep:
            return turn, change(view, update=(turn, schedule.queued(turn, view)))
        return turn, change(view, remove=turn, remember=True)

    turn_id = check_key(turn_id, "turn_id")
    found = store.storage.turns.find(turn_id) if is_digest(turn_id) else None
    if found is None or found.conversation.scope != scope.id:
        return None
    return store.storage.turns.transact(found.conversation, decide, turn_id)


async def retry(channel: "Channel", caller: Caller, turn_id: str) -> bool:
    def requeue() -> tuple[bool, Runner | None]:
        turn = _change_failed(channel.store, channel.scope, turn_id, keep=True)
        if turn is None:
            return False, None
        runner = Runner(channel, turn.conversation)
        if open_transactions():
            runner.proceed_on_commit()
            return True, None
        return True, runner

    done, runner = await caller.store(requeue)
    if runner:
        await runner.proceed(caller)
    return done


def discard(store: StateStore, scope: Scope, turn_id: str) -> bool:
    return _change_failed(store, scope, turn_id, keep=False) is not None


def release(
    store: StateStore,
    conversation: Conversation,
    turn_id: str,
    owner: str,
    channel: "Channel | None",
) -> bool:
    """Take a lease from this holder and no other. The turn waits for a worker, or for resume."""

    def decide(view: View) -> tuple[bool, Change | None]:
        turn = view.turn
        if turn is None or turn.status != "running" or turn.owner != owner:
            return False, None
        return True, change(view, update=(turn, schedule.released(turn, view)))

    done = store.storage.turns.transact(conversation, decide, turn_id)
    if done and channel and channel.delivery == "celery":
        Runner(channel, conversation).proceed_on_commit()
    return done


def revoke(store: StateStore, conversation: Conversation, action_id: str) -> bool:
    """Expire an undecided action. Through the head, so that a click wins or loses cleanly."""

    def decide(view: View) -> tuple[bool, Change | None]:
        action = view.action
        if action is None or action.decided_at is not None or action.expires_at <= view.clock:
            return False, None
        return True, change(view, action=action._replace(expires_at=view.clock))

    return store.storage.turns.transact(conversation, decide, action_id=action_id)

"""What an operator can do to a turn or an action.

Those that take a store, and no ``Setup``, also reach the data of a channel that was removed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from chat_state.process.callers import Caller
from chat_state.runtime.events import Event
from chat_state.runtime.payloads import Payload
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import transitions
from chat_state.runtime.turns.runner import Runner
from chat_state.stores import StateStore
from chat_state.stores.arguments import check_key
from chat_state.stores.ids import is_digest
from chat_state.stores.records import Change, Conversation, Scope, Snapshot, Turn

Transition = Callable[[Snapshot, Turn], Change]


@dataclass(frozen=True)
class FailedTurn:
    """A turn that waits for ``retry`` or ``discard``."""

    turn_id: str
    conversation: str
    event: Event
    user_id: str | None
    attempt: int
    error: str
    """The traceback."""
    failed_at: datetime


def live_failures(store: StateStore, scope: Scope) -> Iterator[Turn]:
    """A channel's failed turns that are within their retention."""
    now = store.now()
    return (turn for turn in store.storage.turns.failed(scope) if not turn.is_expired(now))


def failed(setup: Setup) -> list[FailedTurn]:
    """The same with their events, oldest first."""
    found = []
    for turn in live_failures(setup.store, setup.scope):
        if contents := setup.turns.contents(turn.id):
            stored, when = Payload.unpack(contents.payload), turn.failed_at or 0
            about = (turn.id, turn.conversation.key, stored.event, stored.user_id, turn.attempt)
            found.append(FailedTurn(*about, turn.error, datetime.fromtimestamp(when, UTC)))
    return sorted(found, key=lambda turn: turn.failed_at)


async def retry(setup: Setup, caller: Caller, turn_id: str) -> bool:
    """Queue a failed turn again, and get it going."""
    turn = await caller.store(
        _change_failed, setup.store, setup.scope, turn_id, transitions.requeue
    )
    if turn:
        await Runner(setup, turn.conversation).proceed(caller)
    return turn is not None


def discard(store: StateStore, scope: Scope, turn_id: str) -> bool:
    """Delete a failed turn. Its event stays a duplicate."""
    return _change_failed(store, scope, turn_id, transitions.finish) is not None


def erase(store: StateStore, turn: Turn) -> bool:
    """Delete a turn in any status. If it is running, that fences it off."""
    return _change(store, turn.conversation, turn.id, transitions.finish, lambda turn, clock: True)


def release(
    store: StateStore, conversation: Conversation, turn_id: str, owner: str, setup: Setup | None
) -> bool:
    """Take a lease from this holder and no other. The turn waits for a worker, or for resume."""

    def is_theirs(turn: Turn, clock: float) -> bool:
        return turn.status == "running" and turn.owner == owner

    done = _change(store, conversation, turn_id, transitions.release, is_theirs)
    if done and setup:
        Runner(setup, conversation).wake()
    return done


def revoke(store: StateStore, conversation: Conversation, action_id: str) -> bool:
    """Expire an undecided action."""

    def decide(snapshot: Snapshot) -> tuple[bool, Change | None]:
        action = snapshot.action
        if action is None or action.decided_at is not None or action.expires_at <= snapshot.clock:
            return False, None
        return True, transitions.revoke(snapshot, action)

    return store.storage.turns.transact(conversation, decide, action_id=action_id)


def _change_failed(
    store: StateStore, scope: Scope, turn_id: str, transition: Transition
) -> Turn | None:
    def is_failed(turn: Turn, clock: float) -> bool:
        return turn.status == "failed" and not turn.is_expired(clock)

    turn_id = check_key(turn_id, "turn_id")
    found = store.storage.turns.find(turn_id) if is_digest(turn_id) else None
    if found is None or found.conversation.scope != scope.id:
        return None
    return found if _change(store, found.conversation, turn_id, transition, is_failed) else None


def _change(
    store: StateStore,
    conversation: Conversation,
    turn_id: str,
    transition: Transition,
    applies: Callable[[Turn, float], bool],
) -> bool:
    def decide(snapshot: Snapshot) -> tuple[bool, Change | None]:
        if snapshot.turn is None or not applies(snapshot.turn, snapshot.clock):
            return False, None
        return True, transition(snapshot, snapshot.turn)

    return store.storage.turns.transact(conversation, decide, turn_id)

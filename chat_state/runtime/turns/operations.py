"""What an operator can do to a turn or an action.

Those that take a store, and no ``Setup``, also reach the data of a channel that was removed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from chat_state.process.callers import Caller
from chat_state.runtime import actions, lease
from chat_state.runtime.events import FailedTurn, identifier
from chat_state.runtime.payloads import Failure
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import dependents, recovery, transitions
from chat_state.runtime.turns.runner import Runner
from chat_state.stores import StateStore
from chat_state.stores.arguments import check_key
from chat_state.stores.ids import is_digest
from chat_state.stores.records import Change, Conversation, Scope, Snapshot, Turn
from chat_state.stores.storage import TurnStorage

Transition = Callable[[Snapshot, Turn], Change]


def live_failures(store: StateStore, scope: Scope) -> Iterator[Turn]:
    """A channel's failed turns that are within their retention."""
    now = store.now()
    return (turn for turn in store.storage.turns.failed(scope) if not turn.is_expired(now))


def failed(setup: Setup) -> list[FailedTurn]:
    """The same with their events, oldest first."""
    found = []
    for turn in live_failures(setup.store, setup.scope):
        if payload := dependents.payload_of(setup.turns, turn):
            found.append(payload.failed(Failure.of(turn), turn.conversation.key))
    return sorted(found, key=lambda turn: turn.failed_at)


async def retry(setup: Setup, turn_id: str, caller: Caller) -> bool:
    """Queue a failed turn again, and get it going."""
    turn = await caller.store(_find, setup.store, setup.scope, turn_id)
    return turn is not None and await _retry(setup, caller, [turn]) > 0


async def retry_failed(setup: Setup, key: str | None, caller: Caller) -> int:
    """The same for all of a channel's or a conversation's failed turns. Counts them."""

    key = None if key is None else identifier(key, "conversation")

    def chosen() -> list[Turn]:
        turns = live_failures(setup.store, setup.scope)
        return [turn for turn in turns if key in (None, turn.conversation.key)]

    return await _retry(setup, caller, await caller.store(chosen))


async def _retry(setup: Setup, caller: Caller, turns: list[Turn]) -> int:
    ids: defaultdict[Conversation, list[str]] = defaultdict(list)
    for turn in sorted(turns, key=lambda turn: turn.arrival):
        ids[turn.conversation].append(turn.id)
    counts = {each: await caller.store(_requeue, setup.turns, each, ids[each]) for each in ids}
    await recovery.proceed_all(setup, caller, [each for each, count in counts.items() if count])
    return sum(counts.values())


def _requeue(turns: TurnStorage, conversation: Conversation, ids: list[str]) -> int:
    def decide(snapshot: Snapshot) -> tuple[int, Change | None]:
        def still_failed(turn_ids: list[str]) -> list[Turn]:
            return [turn for turn in turns.find(turn_ids) if _is_failed(turn, snapshot.clock)]

        found = still_failed(ids)
        reports = still_failed([transitions.report_id(t) for t in found if t.failure_reported])
        found = [turn for turn in found if turn.id not in {report.id for report in reports}]
        theirs = dependents.dependents_of(turns, found)
        return len(found), transitions.requeue(snapshot, found, theirs, reports) if found else None

    return turns.transact(conversation, decide, ids[0])


def discard(store: StateStore, scope: Scope, turn_id: str) -> Turn | None:
    """Delete a failed turn, and return it. Its event stays a duplicate."""
    turn = _find(store, scope, turn_id)
    return turn if turn and _remove(store, turn, _is_failed) else None


async def discard_and_proceed(setup: Setup, turn_id: str, caller: Caller) -> bool:
    """The same. The follow-ups that waited for it are then judged."""
    turn = await caller.store(discard, setup.store, setup.scope, turn_id)
    if turn and turn.follow_ups:
        await recovery.proceed_all(setup, caller, [turn.conversation])
    return turn is not None


async def cancel(setup: Setup, key: str, caller: Caller) -> int:
    """End a conversation's running turns and waiting messages, but no click's turn. Counts them."""
    conversation = setup.scope.conversation(identifier(key, "conversation"))

    def decide(snapshot: Snapshot) -> tuple[list[Turn], Change | None]:
        queue = setup.turns.unfinished(conversation) if snapshot.head.unfinished else []
        ended = [
            t for t in queue if t.kind == "message" or (t.status == "running" and t.kind != "click")
        ]
        return ended, dependents.finish(setup.turns, snapshot, *ended) if ended else None

    ended = await caller.store(setup.turns.transact, conversation, decide)
    for turn in ended:
        lease.tell_holder(turn.owner)
    if ended:
        await recovery.proceed_all(setup, caller, [conversation])
    return len(ended)


def erase(store: StateStore, turn: Turn) -> bool:
    """Delete a turn in any status. If it is running, that fences it off."""
    return _remove(store, turn, lambda turn, clock: True)


def erase_all(turns: TurnStorage, conversation: Conversation) -> list[Turn]:
    """Delete all of a conversation's turns and timers in one step, and return them."""

    def decide(snapshot: Snapshot) -> tuple[list[Turn], Change | None]:
        failures = (
            t for t in turns.failed(conversation.in_scope) if t.conversation == conversation
        )
        found = [*turns.unfinished(conversation), *turns.by_due_time(conversation), *failures]
        ended = list({t.id: t for t in (*found, *dependents.dependents_of(turns, found))}.values())
        return ended, transitions.finish(snapshot, ended, []) if ended else None

    ended = turns.transact(conversation, decide)
    for turn in ended:
        lease.tell_holder(turn.owner)
    return ended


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
        action = actions.open_action(snapshot)
        return action is not None, action and transitions.revoke(snapshot, action)

    return store.storage.turns.transact(conversation, decide, action_id=action_id)


def _is_failed(turn: Turn, clock: float) -> bool:
    return turn.status == "failed" and not turn.is_expired(clock)


def _find(store: StateStore, scope: Scope, turn_id: str) -> Turn | None:
    found = store.storage.turns.find([turn_id]) if is_digest(check_key(turn_id, "turn_id")) else []
    return next((turn for turn in found if turn.conversation.scope == scope.id), None)


def _remove(store: StateStore, turn: Turn, applies: Callable[[Turn, float], bool]) -> bool:
    finish = partial(dependents.finish, store.storage.turns)
    return _change(store, turn.conversation, turn.id, finish, applies)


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

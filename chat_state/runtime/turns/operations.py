"""What an operator can do to a conversation, an unfinished turn or an action.

Those that take a store, and no ``Setup``, also reach the data of a channel that was removed.
"""

from collections.abc import Callable
from functools import partial

from chat_state.process.callers import Caller
from chat_state.runtime import actions, lease
from chat_state.runtime.events import identifier
from chat_state.runtime.setup import Setup
from chat_state.runtime.turns import dependents, recovery, transitions
from chat_state.runtime.turns.runner import Runner
from chat_state.stores import StateStore
from chat_state.stores.records import Change, Conversation, Snapshot, StoredAction, Turn
from chat_state.stores.storage import TurnStorage

Transition = Callable[[Snapshot, Turn], Change]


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
    finish = partial(dependents.finish, store.storage.turns)
    return _change(store, turn.conversation, turn.id, finish, lambda turn: True)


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

    def is_theirs(turn: Turn) -> bool:
        return turn.status == "running" and turn.owner == owner

    done = _change(store, conversation, turn_id, transitions.release, is_theirs)
    if done:
        lease.tell_holder(owner)
    if done and setup:
        Runner(setup, conversation).wake()
    return done


def revoke(store: StateStore, conversation: Conversation, action_id: str) -> bool:
    """Expire an undecided action."""

    def decide(snapshot: Snapshot) -> tuple[bool, Change | None]:
        action = actions.open_action(snapshot)
        return action is not None, action and transitions.revoke(snapshot, action)

    return store.storage.turns.transact(conversation, decide, action_id=action_id)


def cancel_timer(store: StateStore, conversation: Conversation, turn_id: str) -> bool:
    """Remove a timer that has not fired."""
    return _change(
        store, conversation, turn_id, transitions.forget, lambda t: t.status == "pending"
    )


def disallow(turns: TurnStorage, action: StoredAction, actor: str) -> bool:
    """Take this actor out of the action's ``allowed`` list."""

    def decide(snapshot: Snapshot) -> tuple[bool, Change | None]:
        terms = snapshot.action and actions.Terms.unpack(snapshot.action.terms)
        if not (snapshot.action and terms and actor in (allowed := terms.allowed or [])):
            return False, None
        left = [each for each in allowed if each != actor]
        return True, transitions.amend(snapshot, actions.with_terms(snapshot.action, allowed=left))

    return turns.transact(action.conversation, decide, action_id=action.id)


def _change(
    store: StateStore,
    conversation: Conversation,
    turn_id: str,
    transition: Transition,
    applies: Callable[[Turn], bool],
) -> bool:
    def decide(snapshot: Snapshot) -> tuple[bool, Change | None]:
        if snapshot.turn is None or not applies(snapshot.turn):
            return False, None
        return True, transition(snapshot, snapshot.turn)

    return store.storage.turns.transact(conversation, decide, turn_id)

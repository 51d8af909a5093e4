"""What an operator can do to a conversation, an unfinished turn or an action.

The functions that take the turns' storage, and need no ``Setup``, also reach a removed channel.
"""

from collections.abc import Callable

from chat_state.runtime.effects.lease import tell_holder
from chat_state.runtime.engine import recovery, transitions, workers
from chat_state.runtime.events import can_be_stopped, decisions, kind_of
from chat_state.runtime.events.fields import identifier
from chat_state.runtime.setup import Setup
from chat_state.runtime.upkeep.stopping import give_up, keep_what_was_shown
from chat_state.stores.arguments import check_key
from chat_state.stores.chat.turns import TurnStorage
from chat_state.stores.records import Change, Conversation, Snapshot, Turn


def cancel(setup: Setup, key: str, turn_id: str | None) -> int:
    """End the named turn, or else the running turns and the waiting messages. Counts them."""
    conversation = setup.scope.conversation(identifier(key, "conversation"))
    named = None if turn_id is None else check_key(turn_id, "turn_id")

    def is_meant(turn: Turn) -> bool:
        if named:
            return named in (turn.id, *turn.merged.split())
        return turn.status == "running" or turn.has_acted or kind_of(turn).is_message

    def chosen() -> list[Turn]:
        queue = setup.turns.unfinished(conversation)
        return [turn for turn in queue if can_be_stopped(turn) and is_meant(turn)]

    def decide(snapshot: Snapshot) -> tuple[list[Turn], Change | None]:
        queue = chosen() if snapshot.head.unfinished else []
        ended = [turn for turn in queue if ids is None or turn.id in ids]
        return ended, give_up(setup.turns, snapshot, ended) if ended else None

    ids = None
    if setup.shows_transcript(conversation.key):
        ids = {turn.id: turn for turn in chosen()}  # Turns that arrive later are spared.
        keep_what_was_shown(setup, [turn for turn in ids.values() if turn.attempt])
    ended = setup.turns.transact(conversation, decide)
    for turn in ended:
        tell_holder(turn.owner)
    if ended:
        recovery.proceed_all(setup, [conversation])
    return len(ended)


def release(
    turns: TurnStorage, conversation: Conversation, turn_id: str, owner: str, setup: Setup | None
) -> bool:
    """Take a lease from this holder and no other. The turn waits for a worker, or for resume."""

    def transition(snapshot: Snapshot, turn: Turn) -> Change | None:
        is_theirs = turn.status == "running" and turn.owner == owner
        return transitions.release(snapshot, turn) if is_theirs else None

    if done := change_turn(turns, conversation, turn_id, transition):
        tell_holder(owner)
    if done and setup:
        workers.start(setup)
        setup.wake(conversation)
    return done


def revoke(turns: TurnStorage, conversation: Conversation, action_id: str) -> bool:
    """End an undecided action, and its timeout."""

    def decide(snapshot: Snapshot) -> tuple[bool, Change | None]:
        writes = decisions.revoke(turns, snapshot)
        return writes is not None, writes

    return turns.transact(conversation, decide, action_id=action_id)


def cancel_timer(turns: TurnStorage, conversation: Conversation, turn_id: str) -> bool:
    def transition(snapshot: Snapshot, turn: Turn) -> Change | None:
        return transitions.forget(snapshot, turn) if turn.status == "pending" else None

    return change_turn(turns, conversation, turn_id, transition)


def change_turn(
    turns: TurnStorage,
    conversation: Conversation,
    turn_id: str,
    transition: Callable[[Snapshot, Turn], Change | None],
) -> bool:
    """Commit a transition of one turn. False if the turn is gone, or the transition gives None."""

    def decide(snapshot: Snapshot) -> tuple[bool, Change | None]:
        writes = snapshot.turn and transition(snapshot, snapshot.turn)
        return writes is not None, writes

    return turns.transact(conversation, decide, turn_id)

"""Which of one actor's messages become one turn, and when that starts."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from chat_state.runtime.events import kind_of
from chat_state.stores.records import Snapshot, Turn

MAX_BURST = 50
# The longest wait for a burst, in units of ``debounce``, so that someone who never pauses is still
# answered.
_LONGEST_BURST = 5


class Burst(NamedTuple):
    """Waiting messages that are to be one turn."""

    turns: list[Turn]
    ready_at: float


def can_merge(turn: Turn) -> bool:
    """Whether the turn is a message that no handler has seen."""
    return kind_of(turn).is_message and turn.attempt == 0


def gather(queue: Sequence[Turn], debounce: float) -> Burst:
    """Make a burst of the first turn and the same actor's messages that directly follow it.

    The first turn must pass ``can_merge``.
    """
    turns, size = [queue[0]], queue[0].message_count
    for turn in queue[1:]:
        if not (can_merge(turn) and turn.is_by_author_of(queue[0])):
            break
        if size + turn.message_count > MAX_BURST:
            return Burst(turns, 0)
        turns.append(turn)
        size += turn.message_count
    quiet, latest = turns[-1].queued_at + debounce, turns[0].queued_at + _LONGEST_BURST * debounce
    return Burst(turns, 0 if size >= MAX_BURST else min(quiet, latest))


def first_of_full_burst(snapshot: Snapshot) -> Turn | None:
    """The message that waits for the rest of its burst, if one more may make that full."""
    front, is_long = snapshot.front, snapshot.head.waiting + 1 >= MAX_BURST
    return front if is_long and front and front.ready_at and can_merge(front) else None


def next_message(queue: Iterable[Turn], interrupted: Turn) -> Turn | None:
    """The queued message, if any, whose turn will also answer the interrupted turn's messages."""
    waiting = (turn for turn in queue if turn.status == "waiting" and can_merge(turn))
    return next((turn for turn in waiting if turn.is_by_author_of(interrupted)), None)

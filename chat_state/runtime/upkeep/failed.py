"""Failed turns: listing, retrying and discarding them, and telling what came of that."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Literal

from chat_state.runtime.engine import dependents, recovery, transitions
from chat_state.runtime.events.failure import FailedTurn, FailurePayload
from chat_state.runtime.events.fields import identifier
from chat_state.runtime.setup import Setup
from chat_state.runtime.upkeep.stopping import give_up
from chat_state.stores.arguments import check_key
from chat_state.stores.changes import change
from chat_state.stores.chat.turns import TurnStorage
from chat_state.stores.ids import is_digest
from chat_state.stores.records import Change, Conversation, Snapshot, Turn

Transition = Callable[[TurnStorage, Snapshot, list[Turn]], tuple[int, Change]]
Changed = dict[Conversation, int]
"""How many turns were changed, in each conversation."""
Progress = Literal["ended", "failed again", "put off", "under way", "untouched"]


def unexpired(setup: Setup, key: str | None = None) -> Iterator[Turn]:
    """A channel's or a conversation's failed turns that are within their retention."""
    now, turns = setup.store.now(), setup.turns.failed(setup.scope)
    return (t for t in turns if key in (None, t.conversation.key) and not t.is_expired(now))


def failed(setup: Setup) -> list[FailedTurn]:
    """The channel's failed turns that are within their retention, with events, oldest first."""
    found = []
    for turn in unexpired(setup):
        if payload := dependents.payload_of(setup.turns, turn):
            found.append(FailurePayload.about(turn, payload).subject)
    return sorted(found, key=lambda turn: turn.failed_at)


def retry(setup: Setup, turn_id: str, fresh: bool) -> bool:
    return bool(_and_proceed(setup, lambda: requeue(setup.turns, _find(setup, turn_id), fresh)))


def retry_failed(setup: Setup, key: str | None, fresh: bool) -> int:
    """Retry all of a channel's or a conversation's failed turns, and count them."""
    key = None if key is None else identifier(key, "conversation")
    return _and_proceed(setup, lambda: requeue(setup.turns, unexpired(setup, key), fresh))


def discard(setup: Setup, turn_id: str) -> bool:
    """Delete a failed turn. The follow-ups that waited for it are then judged."""
    return _and_proceed(setup, lambda: remove(setup.turns, _find(setup, turn_id))) > 0


def requeue(turns: TurnStorage, chosen: Iterable[Turn], fresh: bool = False) -> Changed:
    """Queue the chosen turns that are still failed, by arrival, in one commit per conversation."""
    return _change(turns, chosen, partial(_requeuing, fresh))


def remove(turns: TurnStorage, chosen: Iterable[Turn]) -> Changed:
    """Delete the chosen turns that are still failed. Their events stay duplicates."""
    return _change(turns, chosen, _removing)


def sweep_older(setup: Setup, max_age: float, dry_run: bool) -> Iterator[int]:
    """Remove the turns that failed over ``max_age`` ago, though they would expire later or never.

    Yields how many records go with each.
    """

    def is_old(turn: Turn, now: float) -> bool:
        return (turn.failed_at or now) <= now - max_age

    def decide(snapshot: Snapshot) -> tuple[int, Change | None]:
        if not (
            (turn := snapshot.turn) and turn.status == "failed" and is_old(turn, snapshot.clock)
        ):
            return 0, None
        gone = [turn, *dependents.dependents_of(setup.turns, [turn])]
        return len(gone), None if dry_run else change(snapshot, forget=gone)

    now = setup.store.now()
    for old in (each for each in unexpired(setup) if is_old(each, now)):
        yield setup.turns.transact(old.conversation, decide, old.id)


def progress(status: str | None, failures: int, *, has_failed_since: bool) -> Progress:
    """What has become of a turn that was chosen for a retry. It has no status once it is gone."""
    if status == "failed":
        return "failed again" if has_failed_since else "untouched"
    if status == "waiting" and failures:
        return "put off"
    return "under way" if status else "ended"


def _and_proceed(setup: Setup, make_change: Callable[[], Changed]) -> int:
    changed = make_change()
    recovery.proceed_all(setup, list(changed))
    return sum(changed.values())


def _change(turns: TurnStorage, chosen: Iterable[Turn], transition: Transition) -> Changed:
    by_conversation: defaultdict[Conversation, list[str]] = defaultdict(list)
    for turn in sorted(chosen, key=lambda turn: turn.arrival):
        by_conversation[turn.conversation].append(turn.id)

    def decide(ids: list[str], snapshot: Snapshot) -> tuple[int, Change | None]:
        found = _still_failed(turns, snapshot, ids)
        return transition(turns, snapshot, found) if found else (0, None)

    counts = {
        conversation: turns.transact(conversation, partial(decide, ids), ids[0])
        for conversation, ids in by_conversation.items()
    }
    return {conversation: count for conversation, count in counts.items() if count}


def _requeuing(
    fresh: bool, turns: TurnStorage, snapshot: Snapshot, found: list[Turn]
) -> tuple[int, Change]:
    reported = [transitions.report_id(turn) for turn in found if turn.failure_reported]
    reports = _still_failed(turns, snapshot, reported)
    found = [turn for turn in found if turn.id not in {report.id for report in reports}]
    theirs = dependents.dependents_of(turns, found)
    return len(found), transitions.requeue(snapshot, found, theirs, reports, fresh=fresh)


def _removing(turns: TurnStorage, snapshot: Snapshot, found: list[Turn]) -> tuple[int, Change]:
    return len(found), give_up(turns, snapshot, found)


def _still_failed(turns: TurnStorage, snapshot: Snapshot, ids: Sequence[str]) -> list[Turn]:
    is_loaded = snapshot.turn and list(ids) == [snapshot.turn.id]
    found = [snapshot.turn] if snapshot.turn and is_loaded else turns.find(ids)
    return [t for t in found if t.status == "failed" and not t.is_expired(snapshot.clock)]


def _find(setup: Setup, turn_id: str) -> list[Turn]:
    found = setup.turns.find([turn_id]) if is_digest(check_key(turn_id, "turn_id")) else []
    if found and found[0].status == "merged":  # The turn that took over goes by its id.
        return [turn for turn in unexpired(setup) if turn.first_id == turn_id]
    return [turn for turn in found if turn.conversation.scope == setup.scope.id]

"""Every change of a turn's status, and which turn runs next. Nothing here does any I/O.

A transition takes a ``Snapshot`` and gives the ``Change`` to commit against it.
"""

import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

from chat_state.runtime.config import Rules
from chat_state.stores.changes import change
from chat_state.stores.ids import digest
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Snapshot, StoredAction, Turn

# Twice can be bad luck, such as two deploys. The third time, the turn itself is the suspect.
MAX_DEATHS = 3
# A platform redelivers for as long as it gets errors, which from a broken handler is for ever.
_MAX_ATTEMPTS_BY_REDELIVERY = 5
_MAX_ERROR_LENGTH = 20_000


class LeaseTerms(NamedTuple):
    """What a worker asks for when it claims a turn."""

    owner: str
    length: float


# Which turn runs next


def is_dead(turn: Turn, clock: float) -> bool:
    """Whether it is running on a lease that has ended."""
    return turn.lease_until is not None and turn.lease_until <= clock


def lives_left(turn: Turn) -> int:
    """Of a turn that is due: how many more workers it may lose."""
    return MAX_DEATHS - with_death_counted(turn).deaths


def with_death_counted(turn: Turn) -> Turn:
    """Of a turn that is due: if it is running, its worker has died."""
    return turn._replace(deaths=turn.deaths + (turn.status == "running"))


def is_rerun_by_redelivery(turn: Turn) -> bool:
    """Whether its event, if that came again, would run it again."""
    is_open = not turn.needs_operator and turn.attempt < _MAX_ATTEMPTS_BY_REDELIVERY
    return turn.status == "failed" and is_open


def due_at(turn: Turn, clock: float) -> float:
    """From when the turn may be claimed, once no other turn is in its way."""
    if turn.lease_until is not None:
        return turn.lease_until
    # A turn that was never put off is due even for a worker whose clock is behind.
    ready_at = turn.ready_at or 0
    return ready_at if ready_at > turn.queued_at else min(clock, turn.queued_at)


def upcoming(snapshot: Snapshot, rules: Rules) -> Turn | None:
    """The turn to claim next, now or later. Only the front, unless turns may overlap."""
    clock = snapshot.clock
    turns = (snapshot.front, snapshot.soonest if rules.mode == "parallel" else None)
    return min(filter(None, turns), key=lambda turn: max(clock, due_at(turn, clock)), default=None)


def next_turn(snapshot: Snapshot, rules: Rules) -> Turn | None:
    """The turn that anyone may claim now."""
    turn = upcoming(snapshot, rules)
    return turn if turn and due_at(turn, snapshot.clock) <= snapshot.clock else None


# Into the queue


def enqueue(
    snapshot: Snapshot,
    rules: Rules,
    turn: Turn,
    *,
    payload: str | None,
    follow_ups: Sequence[Turn],
    lease: LeaseTerms | None,
    superseded: Turn | None,
    decided: StoredAction | None,
) -> Change:
    """Put a turn at the back of the queue, and with a ``lease`` start it at once.

    A new turn has a ``payload``. One without is a failed turn whose event came again, and
    its ``follow_ups`` come back behind it.
    """
    queued = _queued(snapshot, turn)
    if lease:
        queued = _started(snapshot, queued, lease)
    writes = change(
        snapshot,
        add=[(queued, payload)] if payload else [],
        update=[] if payload else [(turn, queued), *_back_in(snapshot, follow_ups, 1)],
        finish=[superseded] if superseded else [],
        action=decided,
    )
    return _with_due_time(snapshot, rules, writes)


def requeue(
    snapshot: Snapshot, failed: Sequence[Turn], follow_ups: Sequence[Turn], reports: Sequence[Turn]
) -> Change:
    """An operator gives failed turns a fresh start, at the back and in their order of arrival.

    ``reports`` are failed ``on_failure`` turns about them, which now have nothing to say.
    """
    return change(snapshot, update=_back_in(snapshot, [*failed, *follow_ups]), finish=reports)


# Running


def claim(snapshot: Snapshot, rules: Rules, turn: Turn, lease: LeaseTerms) -> Change:
    """Start a turn that waits, or take over one whose worker has died."""
    started = _started(snapshot, with_death_counted(turn), lease)
    return _with_due_time(snapshot, rules, change(snapshot, update=[(turn, started)]))


def retry_later(
    snapshot: Snapshot, turn: Turn, *, rules: Rules, error: BaseException, pause: float
) -> Change:
    """Back to waiting, at the same position, and not due until the pause has passed."""
    waiting = _waiting(turn)._replace(failures=turn.failures + 1, error=_traceback(error))
    waiting = waiting._replace(ready_at=snapshot.now() + pause) if pause else waiting
    return _with_due_time(snapshot, rules, change(snapshot, update=[(turn, waiting)]))


def release(snapshot: Snapshot, turn: Turn) -> Change:
    """Back to waiting, at the same position and with no death counted."""
    return change(snapshot, update=[(turn, _waiting(turn))])


def pardon(snapshot: Snapshot, turn: Turn, follow_ups: Sequence[Turn]) -> Change:
    """Take back a death that was an outage. If the turn failed of it, queue it again."""
    if turn.status == "failed" and turn.deaths >= MAX_DEATHS:
        return requeue(snapshot, [turn], follow_ups, [])
    return change(snapshot, update=[(turn, turn._replace(deaths=turn.deaths - 1))])


def postpone_due_time(snapshot: Snapshot, rules: Rules) -> Change | None:
    """Where no turn is due: correct a head that says otherwise, so that resume passes it by."""
    head, turn = snapshot.head, upcoming(snapshot, rules)
    if head.due_at is None or head.due_at > snapshot.clock:
        return None
    return _due(change(snapshot), turn and due_at(turn, snapshot.clock))


# Out of the queue


def finish(snapshot: Snapshot, turn: Turn) -> Change:
    """Remove the turn. Its event stays a duplicate for the dedup window."""
    return change(snapshot, finish=[turn])


def forget(snapshot: Snapshot, turn: Turn) -> Change:
    """Remove the turn as if its event had never come."""
    return change(snapshot, forget=[turn])


def discard(snapshot: Snapshot, turn: Turn, follow_ups: Sequence[Turn]) -> Change:
    """As ``finish``, for a turn that never will. What waited for it is judged without it."""
    return change(snapshot, finish=[turn], update=_back_in(snapshot, follow_ups))


def fail(
    snapshot: Snapshot,
    rules: Rules,
    turn: Turn,
    error: BaseException,
    *,
    needs_operator: bool,
    follow_ups: Sequence[Turn],
    report: Callable[[Turn], str] | None,
) -> Change:
    """Set the turn aside, with the follow-ups that depend on it, and let the conversation move on.

    ``report`` gives the payload of an ``on_failure`` turn, which takes over the turn's position.
    """
    now = snapshot.now()
    expires_at = rules.failed_retention and now + rules.failed_retention
    failed = _waiting(turn)._replace(
        status="failed",
        position=None,
        ready_at=None,
        failures=turn.failures + 1,
        needs_operator=needs_operator,
        failed_at=now,
        expires_at=expires_at,
        error=_traceback(error),
        failure_reported=turn.failure_reported or report is not None,
        follow_ups=" ".join(each.id for each in follow_ups),
    )
    aside = [(each, each._replace(position=None, expires_at=expires_at)) for each in follow_ups]
    reporting = Turn(
        turn.conversation,
        report_id(turn),
        "waiting",
        turn.position,
        ready_at=now,
        kind="failure",
        user_ref=turn.user_ref,
        subject_ref=turn.subject_ref,
        queued_at=now,
    )
    add = [(reporting, report(failed))] if report else []
    return change(snapshot, add=add, update=[(turn, failed), *aside])


def report_id(turn: Turn) -> str:
    """The id of the ``on_failure`` turn about this one."""
    return digest(turn.id, "failure", f"{turn.arrival:.0f}")


def revoke(snapshot: Snapshot, action: StoredAction) -> Change:
    """Expire an action. It goes through the head, so that a click wins or loses cleanly."""
    return change(snapshot, action=action._replace(expires_at=snapshot.clock))


def _waiting(turn: Turn) -> Turn:
    return turn._replace(status="waiting", owner="", lease_until=None, ready_at=turn.queued_at)


def _queued(snapshot: Snapshot, turn: Turn, places_on: int = 1) -> Turn:
    now, is_follow_up = snapshot.now(), turn.status == AWAITS_SUBSCRIPTION
    return turn._replace(
        status=AWAITS_SUBSCRIPTION if is_follow_up else "waiting",
        position=snapshot.head.last + places_on,
        ready_at=None if is_follow_up else now,
        arrived_at=turn.arrival or None,
        queued_at=now,
        deaths=0,
        needs_operator=False,
        expires_at=None,
        follow_ups="",
    )


def _back_in(snapshot: Snapshot, turns: Sequence[Turn], after: int = 0) -> list[tuple[Turn, Turn]]:
    by_arrival = enumerate(sorted(turns, key=lambda turn: turn.arrival), after + 1)
    return [(turn, _queued(snapshot, turn, at)._replace(failures=0)) for at, turn in by_arrival]


def _started(snapshot: Snapshot, turn: Turn, lease: LeaseTerms) -> Turn:
    now = snapshot.now()
    return turn._replace(
        status="running",
        owner=lease.owner,
        ready_at=None,
        lease_until=now + lease.length,
        started_at=now,
        attempt=turn.attempt + 1,
    )


def _with_due_time(snapshot: Snapshot, rules: Rules, writes: Change) -> Change:
    """``change`` makes the conversation due at once. Say better, if we know its front after it."""
    queued = {turn.id: turn for turn in writes.saved if turn.position is not None}
    front, soonest = snapshot.front, snapshot.soonest
    if queued and len(queued) == writes.head.unfinished:
        front, soonest = min(queued.values(), key=lambda turn: turn.position or 0), None
    elif front is None or front.id in {turn.id for turn in writes.removed}:
        return writes
    turns = [queued.get(front.id, front)]
    if rules.mode == "parallel":
        turns += filter(
            lambda turn: turn.due_at, [*queued.values(), *([soonest] if soonest else [])]
        )
    return _due(writes, min(due_at(turn, snapshot.clock) for turn in turns))


def _due(writes: Change, at: float | None) -> Change:
    return writes._replace(head=writes.head._replace(due_at=at))


def _traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    if len(text) > _MAX_ERROR_LENGTH:
        text = f"{text[: _MAX_ERROR_LENGTH // 2]}\n[...]\n{text[-_MAX_ERROR_LENGTH // 2 :]}"
    return text.encode(errors="backslashreplace").decode()

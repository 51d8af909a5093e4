"""Every change of a turn's status, and which turn runs next. Nothing here does any I/O.

A transition takes a ``Snapshot`` and gives the ``Change`` to commit against it.
"""

import traceback
from typing import NamedTuple

from chat_state.runtime.config import Rules
from chat_state.stores.changes import change
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Snapshot, StoredAction, Turn

# Twice can be bad luck, such as two deploys. The third time, the turn itself is the suspect.
MAX_DEATHS = 3
_MAX_ERROR_LENGTH = 20_000


class LeaseTerms(NamedTuple):
    """What a worker asks for when it claims a turn."""

    owner: str
    length: float


# Which turn runs next


def is_dead(turn: Turn, clock: float) -> bool:
    """Whether it is running on a lease that has ended."""
    return turn.lease_until is not None and turn.lease_until <= clock


def is_poison(turn: Turn) -> bool:
    """Of a turn that is due: whether it has now lost too many workers to be given another."""
    return _deaths(turn) >= MAX_DEATHS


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
    awaits_subscription: bool,
    lease: LeaseTerms | None,
    superseded: Turn | None,
    decided: StoredAction | None,
) -> Change:
    """Put a turn at the back of the queue, and with a ``lease`` start it at once.

    A new turn has a ``payload``. One without is a failed turn whose event came again.
    """
    queued = _queued(snapshot, turn)
    if awaits_subscription:
        queued = queued._replace(status=AWAITS_SUBSCRIPTION, ready_at=None)
    elif lease:
        queued = _started(snapshot, queued, lease)
    writes = change(
        snapshot,
        add=[(queued, payload)] if payload else [],
        update=[] if payload else [(turn, queued)],
        finish=[superseded] if superseded else [],
        action=decided,
    )
    return _with_due_time(snapshot, rules, writes)


def requeue(snapshot: Snapshot, turn: Turn) -> Change:
    """An operator gives a failed turn another run, at the back of the queue."""
    return change(snapshot, update=[(turn, _queued(snapshot, turn))])


# Running


def claim(snapshot: Snapshot, rules: Rules, turn: Turn, lease: LeaseTerms) -> Change:
    """Start a turn that waits, or take over one whose worker has died."""
    started = _started(snapshot, turn._replace(deaths=_deaths(turn)), lease)
    return _with_due_time(snapshot, rules, change(snapshot, update=[(turn, started)]))


def abandon(snapshot: Snapshot, turn: Turn) -> Change:
    """End the lease at once, as if the worker had died."""
    return change(snapshot, update=[(turn, turn._replace(lease_until=snapshot.clock))])


def release(snapshot: Snapshot, turn: Turn) -> Change:
    """Back to waiting, at the same position and with no death counted."""
    waiting = turn._replace(status="waiting", owner="", lease_until=None, ready_at=turn.queued_at)
    return change(snapshot, update=[(turn, waiting)])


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


def fail(
    snapshot: Snapshot, rules: Rules, turn: Turn, error: BaseException, *, needs_operator: bool
) -> Change:
    """Set the turn aside with its traceback, and let the conversation move on."""
    now = snapshot.now()
    failed = turn._replace(
        status="failed",
        position=None,
        ready_at=None,
        lease_until=None,
        owner="",
        needs_operator=needs_operator,
        failed_at=now,
        expires_at=rules.failed_retention and now + rules.failed_retention,
        error=_traceback(error),
    )
    return change(snapshot, update=[(turn, failed)])


def fail_poison(snapshot: Snapshot, rules: Rules, turn: Turn, error: BaseException) -> Change:
    """Fail a turn instead of claiming it, with its last death counted."""
    return fail(snapshot, rules, turn._replace(deaths=_deaths(turn)), error, needs_operator=True)


def revoke(snapshot: Snapshot, action: StoredAction) -> Change:
    """Expire an action. It goes through the head, so that a click wins or loses cleanly."""
    return change(snapshot, action=action._replace(expires_at=snapshot.clock))


def _deaths(turn: Turn) -> int:
    return turn.deaths + (turn.status == "running")


def _queued(snapshot: Snapshot, turn: Turn) -> Turn:
    now = snapshot.now()
    return turn._replace(
        status="waiting",
        position=snapshot.head.last + 1,
        ready_at=now,
        queued_at=now,
        deaths=0,
        needs_operator=False,
        expires_at=None,
    )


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

"""Every change of a turn's status. Nothing here does any I/O.

A transition takes a ``Snapshot`` and gives the ``Change`` to commit against it. A turn's
``dependents`` are the messages merged into it, and the follow-ups that wait while it is failed.
"""

import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

from chat_state.runtime.config import Rules
from chat_state.runtime.tokens import redact
from chat_state.runtime.turns.order import Burst, due_at, upcoming
from chat_state.stores.changes import change
from chat_state.stores.ids import digest
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Snapshot, StoredAction, Turn

# Twice can be bad luck, such as two deploys. The third time, the turn itself is the suspect.
MAX_DEATHS = 3
_MAX_ERROR_LENGTH = 20_000

Updates = list[tuple[Turn, Turn]]


class LeaseTerms(NamedTuple):
    """What a worker asks for when it claims a turn."""

    owner: str
    length: float


class Arrival(NamedTuple):
    """A turn on its way into the queue, and what that does to the others."""

    turn: Turn
    payload: str | None
    """None for a failed turn whose event came again."""
    dependents: Sequence[Turn] = ()
    decided: StoredAction | None = None
    superseded: Sequence[Turn] = ()
    """A turn that ends unanswered, with its dependents."""
    interrupted: Turn | None = None
    heir: Turn | None = None
    """The waiting message that takes the interrupted ones, if it is not this one."""
    hurried: Turn | None = None
    """A message whose burst may now be full."""


# Into the queue


def enqueue(snapshot: Snapshot, rules: Rules, arrival: Arrival, lease: LeaseTerms | None) -> Change:
    """Put a turn at the back of the queue, and with a ``lease`` start it at once."""
    queued, others = _queued(snapshot, arrival.turn), _back_in(snapshot, arrival.dependents, 1)
    if rules.debounce and arrival.payload and queued.kind == "message" and queued.ready_at:
        queued = queued._replace(ready_at=queued.queued_at + rules.debounce)
    if stopped := arrival.interrupted:
        others.append((stopped, _merged(stopped)))
        if heir := arrival.heir:
            others.append((heir, _holding([stopped], heir)))
        else:
            queued = _holding([stopped], queued)
    if hurried := arrival.hurried:
        others.append((hurried, _waiting(hurried)))
    queued = _started(snapshot, queued, lease) if lease else queued
    writes = change(
        snapshot,
        add=[(queued, arrival.payload)] if arrival.payload else [],
        update=others if arrival.payload else [(arrival.turn, queued), *others],
        finish=arrival.superseded,
        action=arrival.decided,
    )
    return _with_due_time(snapshot, rules, writes)


def requeue(
    snapshot: Snapshot, failed: Sequence[Turn], dependents: Sequence[Turn], reports: Sequence[Turn]
) -> Change:
    """An operator gives failed turns a fresh start, at the back and in their order of arrival.

    ``reports`` are failed ``on_failure`` turns about them, which now have nothing to say.
    """
    return change(snapshot, update=_back_in(snapshot, [*failed, *dependents]), finish=reports)


def schedule(snapshot: Snapshot, timer: Turn, payload: str, at: float) -> Change:
    """Add a timer, or replace the one of the same id, which is then ``snapshot.turn``."""
    timer = timer._replace(status="pending", ready_at=at, queued_at=snapshot.now())
    if snapshot.turn is None:
        return change(snapshot, add=[(timer, payload)])
    return change(snapshot, update=[(snapshot.turn, timer)])._replace(payloads={timer.id: payload})


# Running


def with_death_counted(turn: Turn) -> Turn:
    """Of a turn that is due: if it is running, its worker has died."""
    return turn._replace(deaths=turn.deaths + (turn.status == "running"))


def claim(snapshot: Snapshot, rules: Rules, turn: Turn, lease: LeaseTerms) -> Change:
    """Start a turn that waits, or take over one whose worker has died."""
    started = _started(snapshot, with_death_counted(turn), lease)
    return _with_due_time(snapshot, rules, change(snapshot, update=[(turn, started)]))


def claim_burst(snapshot: Snapshot, rules: Rules, burst: Burst, lease: LeaseTerms) -> Change:
    """Start a burst's newest message, with the others merged into it for good."""
    *earlier, newest = burst.turns
    started = _started(snapshot, _holding(earlier, newest), lease)
    update = [*((turn, _merged(turn)) for turn in earlier), (newest, started)]
    return _with_due_time(snapshot, rules, change(snapshot, update=update))


def await_burst(snapshot: Snapshot, rules: Rules, burst: Burst) -> Change:
    """Put off a burst whose actor is still writing."""
    front = burst.turns[0]
    later = front._replace(status="waiting", ready_at=burst.ready_at)
    return _with_due_time(snapshot, rules, change(snapshot, update=[(front, later)]))


def fire(
    snapshot: Snapshot,
    rules: Rules,
    timer: Turn,
    payload: str,
    lease: LeaseTerms,
    decided: StoredAction | None,
) -> Change:
    """Start a timer as a turn with an id of its own, so that its name is free to schedule again."""
    turn = timer._replace(id=digest(timer.id, lease.owner), kind="click" if decided else timer.kind)
    turn = _started(snapshot, _queued(snapshot, turn._replace(queued_at=0)), lease)
    if snapshot.front and rules.mode != "parallel":
        turn = turn._replace(position=(snapshot.front.position or 0) - 1)
    writes = change(snapshot, add=[(turn, payload)], forget=[timer], action=decided)
    return writes if snapshot.front else _with_due_time(snapshot, rules, writes)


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


def pardon(snapshot: Snapshot, turn: Turn, dependents: Sequence[Turn]) -> Change:
    """Take back a death that was an outage. If the turn failed of it, queue it again."""
    if turn.status == "failed" and turn.deaths >= MAX_DEATHS:
        return requeue(snapshot, [turn], dependents, [])
    return change(snapshot, update=[(turn, turn._replace(deaths=turn.deaths - 1))])


# Out of the queue


def finish(snapshot: Snapshot, turns: Sequence[Turn], dependents: Sequence[Turn]) -> Change:
    """Remove turns, answered or not. Their events stay duplicates for the dedup window.

    The messages merged into them go too. What waited for them is judged without them.
    """
    merged = [turn for turn in dependents if turn.status == "merged"]
    follow_ups = [turn for turn in dependents if turn.status != "merged"]
    return change(snapshot, finish=[*turns, *merged], update=_back_in(snapshot, follow_ups))


def forget(snapshot: Snapshot, turn: Turn) -> Change:
    """Remove the turn as if its event had never come."""
    return change(snapshot, forget=[turn])


def fail(
    snapshot: Snapshot,
    rules: Rules,
    turn: Turn,
    error: BaseException,
    *,
    needs_operator: bool,
    dependents: Sequence[Turn],
    report: Callable[[Turn], str] | None,
) -> Change:
    """Set the turn aside with its dependents, and let the conversation move on.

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
        follow_ups=" ".join(each.id for each in dependents if each.status != "merged"),
    )
    aside = [(each, each._replace(position=None, expires_at=expires_at)) for each in dependents]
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


def amend(snapshot: Snapshot, action: StoredAction) -> Change:
    """Save an action's new terms. That too goes through the head, or it could undo a decision."""
    return change(snapshot, action=action)


# Times alone


def note_times(snapshot: Snapshot, rules: Rules, woken_for: float | None = None) -> Change | None:
    """Where no turn is due: correct a head that says otherwise, and note a wake that is sent."""
    head, turn, soonest = snapshot.head, upcoming(snapshot, rules), snapshot.soonest
    if woken_for is None and (head.due_at is None or head.due_at > snapshot.clock):
        return None
    timers = head.timers if soonest else 0
    head = change(snapshot).head._replace(
        due_at=turn and due_at(turn, snapshot.clock),
        timers=timers,
        timer_at=max(head.timer_at or 0, soonest.due_at or 0) if soonest and timers else None,
        woken_for=woken_for or head.woken_for,
    )
    return Change(head)


def skip_time(snapshot: Snapshot, turns: Sequence[Turn], seconds: float) -> Change:
    """For tests: as if these turns had waited so much longer."""

    def aged(turn: Turn) -> Turn:
        ready_at = turn.ready_at and turn.ready_at - seconds
        return turn._replace(
            arrived_at=turn.arrival, queued_at=turn.queued_at - seconds, ready_at=ready_at
        )

    return change(snapshot, update=[(turn, aged(turn)) for turn in turns])


def _waiting(turn: Turn) -> Turn:
    return turn._replace(status="waiting", owner="", lease_until=None, ready_at=turn.queued_at)


def _merged(turn: Turn) -> Turn:
    return _waiting(turn)._replace(status="merged", position=None, ready_at=None, merged="")


def _holding(earlier: Sequence[Turn], turn: Turn) -> Turn:
    ids = [id_ for each in earlier for id_ in (*each.merged.split(), each.id)]
    return turn._replace(merged=" ".join([*ids, *turn.merged.split()]))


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


def _back_in(snapshot: Snapshot, turns: Sequence[Turn], after: int = 0) -> Updates:
    merged = [(turn, turn._replace(expires_at=None)) for turn in turns if turn.status == "merged"]
    queue = sorted((turn for turn in turns if turn.status != "merged"), key=lambda t: t.arrival)
    return merged + [
        (turn, _queued(snapshot, turn, places_on)._replace(failures=0))
        for places_on, turn in enumerate(queue, after + 1)
    ]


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
    touched = {turn.id for turn in (*writes.saved, *writes.removed)}
    front, soonest, head = snapshot.front, snapshot.soonest, writes.head
    if queued and len(queued) == head.unfinished:
        front, soonest = min(queued.values(), key=lambda turn: turn.position or 0), None
    elif front is None or front.id in touched - queued.keys():
        return writes
    turns = [front := queued.get(front.id, front)]
    if rules.mode == "parallel":
        turns += [turn for turn in (*queued.values(), soonest) if turn and turn.due_at]
    times = [due_at(turn, snapshot.clock) for turn in turns]
    if head.timer_at is not None and (rules.mode == "parallel" or front.attempt == 0):
        times.append(head.timer_at)
    return writes._replace(head=head._replace(due_at=min(times)))


def _traceback(error: BaseException) -> str:
    text = redact("".join(traceback.format_exception(error)))
    if len(text) > _MAX_ERROR_LENGTH:
        text = f"{text[: _MAX_ERROR_LENGTH // 2]}\n[...]\n{text[-_MAX_ERROR_LENGTH // 2 :]}"
    return text.encode(errors="backslashreplace").decode()

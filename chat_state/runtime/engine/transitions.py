"""Every change of a turn's status. Nothing here does any I/O.

A transition takes a ``Snapshot`` and gives the ``Change`` to commit against it. A turn's
``dependents`` are the messages merged into it, the backups of timers that it keeps, and the
follow-ups that wait while it is failed.
"""

import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from chat_state.exceptions import MissingKey
from chat_state.runtime.events import kind_of
from chat_state.runtime.events.decisions import Decision
from chat_state.runtime.events.failure import FailurePayload
from chat_state.runtime.events.message import MessagePayload
from chat_state.runtime.events.payload import Payload
from chat_state.runtime.events.staff import NotedPayload
from chat_state.runtime.policy.bursts import Burst
from chat_state.runtime.policy.rules import Rules
from chat_state.runtime.retry import Pause, service_of
from chat_state.stores.changes import change
from chat_state.stores.ids import digest, new_owner
from chat_state.stores.records import AWAITS_SUBSCRIPTION, STAFF_AHEAD_BY, Change, Snapshot, Turn
from chat_state.stores.tokens import redact

# A turn with this much blame is failed. A turn that kills workers is no suspect for its first two
# kills, so an innocent suspect beside it can be blamed for those.
FULL_BLAME = 3
_MAX_ERROR_LENGTH = 20_000
# A parked turn falls due after this many seconds, in case nothing wakes it.
_LONGEST_PARKED = 3600

_NOT_PARKED: dict[str, Any] = {"wait_queue": "", "parked_from": None}

Updates = list[tuple[Turn, Turn]]


class LeaseTerms(NamedTuple):
    owner: str
    length: float


class Arrival(NamedTuple):
    """A turn on its way into the queue, and what that does to the others."""

    turn: Turn
    payload: str | None
    """None for a failed turn whose event came again."""
    dependents: Sequence[Turn] = ()
    decision: Decision = Decision()
    debounce: float | None = None
    """For how long the turn waits for the rest of its burst."""
    full_burst: Turn | None = None
    """The first message of a burst that may be full, which is to stop waiting."""
    forced_out: Turn | None = None
    interrupted: Turn | None = None
    their_dependents: Sequence[Turn] = ()
    """The dependents of the turn that is forced out or interrupted."""
    next_message: Turn | None = None
    """The waiting message that answers the interrupted ones, if it is not this one."""


# Into the queue


def enqueue(snapshot: Snapshot, rules: Rules, arrival: Arrival, lease: LeaseTerms | None) -> Change:
    """Put a turn at the back of the queue, and with a ``lease`` start it at once.

    The turn is the first of the change's ``saved`` turns.
    """
    queued, others = _queued(snapshot, arrival.turn), _requeued(snapshot, arrival.dependents, 1)
    if arrival.debounce and queued.ready_at:
        queued = queued._replace(ready_at=queued.queued_at + arrival.debounce)
    if first := arrival.full_burst:
        others.append((first, _waiting(first)))
    if stopped := arrival.interrupted:
        others.append((stopped, _merged(stopped)))
        if waiting := arrival.next_message:
            others.append((waiting, _with_merged([stopped], waiting)))
        else:
            queued = _with_merged([stopped], queued)
    queued = _started(snapshot, queued, lease) if lease else queued
    merged, backups, _ = _by_status(arrival.their_dependents)
    writes = change(
        snapshot,
        put=[(None, queued, arrival.payload)] if arrival.payload else [],
        update=others if arrival.payload else [(arrival.turn, queued), *others],
        finish=[arrival.forced_out, *merged] if arrival.forced_out else [],
        forget=[*backups, *arrival.decision.timeouts],
        actions=arrival.decision.actions,
    )
    return rules.mode.timed(snapshot, writes)


def requeue(
    snapshot: Snapshot,
    failed: Sequence[Turn],
    dependents: Sequence[Turn],
    reports: Sequence[Turn] = (),
    *,
    fresh: bool = False,
) -> Change:
    """Give failed turns a new set of attempts, at the back and in their order of arrival.

    ``reports`` are failed ``on_failure`` turns about them, which now have nothing to say.
    """
    update = [
        (old, new._replace(fresh_from=new.attempt + 1) if fresh else new)
        for old, new in _requeued(snapshot, [*failed, *dependents])
    ]
    return change(snapshot, update=update, finish=reports)


# Running


def with_death_counted(turn: Turn) -> Turn:
    """Return a due turn with one more death if it is running, since its worker has then died."""
    if turn.status != "running":
        return turn
    return turn._replace(deaths=turn.deaths + 1, blame=turn.blame + turn.blame_if_killed)


def set_blame_if_killed(snapshot: Snapshot, rules: Rules, turn: Turn, blame: int) -> Change:
    """Note how much the death of a running turn's worker would count against it."""
    staked = turn._replace(blame_if_killed=blame)
    return rules.mode.timed(snapshot, change(snapshot, update=[(turn, staked)]))


def claim(snapshot: Snapshot, rules: Rules, turn: Turn, lease: LeaseTerms) -> Change:
    """Start a turn that waits, or take over one whose worker has died."""
    started = _started(snapshot, with_death_counted(turn), lease)
    return rules.mode.timed(snapshot, change(snapshot, update=[(turn, started)]))


def claim_burst(snapshot: Snapshot, rules: Rules, burst: Burst, lease: LeaseTerms) -> Change:
    """Start a burst's newest message, with the others merged into it for good."""
    *earlier, newest = burst.turns
    started = _started(snapshot, _with_merged(earlier, newest), lease)
    update = [*((turn, _merged(turn)) for turn in earlier), (newest, started)]
    return rules.mode.timed(snapshot, change(snapshot, update=update))


def await_burst(snapshot: Snapshot, rules: Rules, burst: Burst) -> Change:
    """Put off a burst whose actor is still writing."""
    front = burst.turns[0]
    later = front._replace(status="waiting", ready_at=burst.ready_at)
    return rules.mode.timed(snapshot, change(snapshot, update=[(front, later)]))


def fire(
    snapshot: Snapshot,
    rules: Rules,
    timer: Turn,
    kind: str,
    payload: str,
    decision: Decision,
    lease: LeaseTerms | None,
) -> Change:
    """Queue a timer as a turn with an id of its own, so that its name is free to schedule again.

    With a ``lease`` it starts at once.
    """
    turn = _queued(snapshot, timer._replace(id=digest(timer.id, new_owner()), queued_at=0))
    turn = turn._replace(kind=kind, position=rules.mode.position_of_timer(snapshot))
    put = [(None, _started(snapshot, turn, lease) if lease else turn, payload)]
    writes = change(snapshot, put=put, forget=[timer], actions=decision.actions)
    return rules.mode.timed(snapshot, writes)


def retry_later(
    snapshot: Snapshot, rules: Rules, turn: Turn, error: BaseException, pause: float
) -> Change:
    """Put a turn back to waiting, at the same position, and not due until after the pause."""
    waiting = _waiting(turn)._replace(failures=turn.failures + 1, error=_traceback(error))
    waiting = waiting._replace(ready_at=snapshot.now() + pause) if pause else waiting
    return rules.mode.timed(snapshot, change(snapshot, update=[(turn, waiting)]))


def await_outage(
    snapshot: Snapshot,
    rules: Rules,
    turn: Turn,
    error: BaseException,
    pause: Pause,
    *,
    is_parked: bool,
) -> Change:
    """Retry after an outage, without using an attempt.

    If the turn is parked, it is due only when it is woken, or after the longest pause.
    """
    now, wait = snapshot.now(), pause.longest if is_parked else pause.usual
    waiting = _waiting(turn)._replace(
        ready_at=now + wait if wait else turn.queued_at,
        wait_queue=turn.conversation.in_scope.outage_queue(service_of(error)),
        service=service_of(error),
        parked_from=now + pause.least if is_parked else None,
        outage_since=turn.outage_since or now,
        outage_tries=turn.outage_tries + 1,
        # With a wrong key, we would write what the right one cannot read.
        error=turn.error if isinstance(error, MissingKey) else _traceback(error),
    )
    return rules.mode.timed(snapshot, change(snapshot, update=[(turn, waiting)]))


def park(snapshot: Snapshot, rules: Rules, turn: Turn, wait_queue: str) -> Change:
    """Put a turn that is due, but may not start yet, into a wait queue."""
    now = snapshot.now()
    parked = _waiting(with_death_counted(turn))._replace(
        ready_at=now + _LONGEST_PARKED, wait_queue=wait_queue, parked_from=now
    )
    return rules.mode.timed(snapshot, change(snapshot, update=[(turn, parked)]))


def wake_parked(snapshot: Snapshot, rules: Rules, turn: Turn) -> Change:
    """Make a parked turn due, once its shortest pause is over.

    It leaves its wait queue, unless that is an outage's.
    """
    wait_queue = turn.wait_queue if turn.awaits_outage else ""
    woken = _waiting(turn)._replace(
        wait_queue=wait_queue, ready_at=max(turn.parked_from or 0, snapshot.clock)
    )
    return rules.mode.timed(snapshot, change(snapshot, update=[(turn, woken)]))


def release(snapshot: Snapshot, turn: Turn, *, counted: bool = False) -> Change:
    """Put a turn back to waiting, at the same position.

    ``counted`` adds to its ``releases``, for when the turn itself may be the cause.
    """
    waiting = _waiting(turn)._replace(releases=turn.releases + counted)
    return change(snapshot, update=[(turn, waiting)])


def take_lease(snapshot: Snapshot, turn: Turn, lease: LeaseTerms) -> Change:
    """Take the lease of a turn that has started before, to write on its behalf.

    This is no attempt, so ``attempt`` and ``started_at`` stay as they are.
    """
    taken = _started(snapshot, turn, lease)
    taken = taken._replace(attempt=turn.attempt, started_at=turn.started_at)
    return change(snapshot, update=[(turn, taken)])


def uncount_death(snapshot: Snapshot, turn: Turn, dependents: Sequence[Turn]) -> Change:
    """Take back a death that was really an outage. If it failed the turn, queue the turn again."""
    if turn.status == "failed" and turn.blame >= FULL_BLAME:
        update = _requeued(snapshot, [turn, *dependents])
    else:
        update = [(turn, turn._replace(deaths=turn.deaths - 1, blame=0))]
    counted = [(old, new._replace(releases=old.releases + (old is turn))) for old, new in update]
    return change(snapshot, update=counted)


# Out of the queue


def finish(snapshot: Snapshot, turns: Sequence[Turn], dependents: Sequence[Turn]) -> Change:
    """Remove turns, answered or not. Their events stay duplicates for the dedup window.

    The follow-ups that waited for them are judged without them. Their other dependents go too.
    """
    merged, backups, follow_ups = _by_status(dependents)
    update = _requeued(snapshot, follow_ups)
    return change(snapshot, finish=[*turns, *merged], forget=backups, update=update)


def forget(snapshot: Snapshot, turn: Turn, dependents: Sequence[Turn] = ()) -> Change:
    """Remove the turn as if its event had never come."""
    return change(snapshot, forget=[turn, *_by_status(dependents)[1]])


def fail(
    snapshot: Snapshot,
    rules: Rules,
    turn: Turn,
    error: BaseException,
    *,
    needs_operator: bool,
    dependents: Sequence[Turn],
    report: Payload | None,
) -> Change:
    """Set the turn aside with its dependents, and let the conversation move on.

    With the turn's payload as ``report``, an ``on_failure`` turn takes over its position.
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
        follow_ups=" ".join(each.id for each in _by_status(dependents)[2]),
    )
    aside = [(each, each._replace(position=None, expires_at=expires_at)) for each in dependents]
    reporting = Turn(
        turn.conversation,
        report_id(turn),
        "waiting",
        turn.position,
        ready_at=now,
        kind=FailurePayload.kind,
        user_ref=turn.user_ref,
        subject_ref=turn.subject_ref,
        tenant=turn.tenant,
        queued_at=now,
    )
    put = [(None, reporting, FailurePayload.about(failed, report).pack())] if report else []
    return change(snapshot, put=put, update=[(turn, failed), *aside])


def report_id(turn: Turn) -> str:
    """The id of the ``on_failure`` turn about this one."""
    return digest(turn.id, "failure", f"{turn.arrival:.0f}")


# For operators and tests


def take_over(snapshot: Snapshot, messages: Sequence[Turn], staff_ref: str) -> Change:
    """Give the conversation to a staff member.

    These turns lose their leases and their pauses. They, and later messages, become ``noted``
    turns, which write their entries and call no handler.
    """
    update = [(t, _noted(t)._replace(position=t.own_position - STAFF_AHEAD_BY)) for t in messages]
    writes = change(snapshot, update=update)
    return writes._replace(head=writes.head._replace(staff_ref=staff_ref))


def hand_back(writes: Change) -> Change:
    return writes._replace(head=writes.head._replace(staff_ref=""))


def disown(snapshot: Snapshot, turn: Turn, payload: Payload) -> Change:
    """Take the user who caused it out of a turn that belongs to another."""
    disowned = turn._replace(user_ref="", actor_ref="", tenant="")
    return change(snapshot, put=[(turn, disowned, payload.without_actor().pack())])


def skip_time(snapshot: Snapshot, turns: Sequence[Turn], seconds: float) -> Change:
    """Move these turns' times back, as if they had waited ``seconds`` longer."""

    def aged(turn: Turn) -> Turn:
        return turn._replace(
            arrived_at=turn.arrival,
            queued_at=turn.queued_at - seconds,
            ready_at=turn.ready_at and turn.ready_at - seconds,
            started_at=turn.started_at and turn.started_at - seconds,
            backed_up_time=turn.backed_up_time and turn.backed_up_time - seconds,
            parked_from=turn.parked_from and turn.parked_from - seconds,
            outage_since=turn.outage_since and turn.outage_since - seconds,
        )

    return change(snapshot, update=[(turn, aged(turn)) for turn in turns])


def _by_status(dependents: Sequence[Turn]) -> tuple[list[Turn], list[Turn], list[Turn]]:
    """Split dependents into merged messages, backups of timers, and turns that can be queued."""
    return (
        [turn for turn in dependents if turn.status == "merged"],
        [turn for turn in dependents if turn.status == "backup"],
        [turn for turn in dependents if turn.status not in ("merged", "backup")],
    )


def _waiting(turn: Turn) -> Turn:
    return turn._replace(
        status="waiting", owner="", lease_until=None, ready_at=turn.queued_at, **_NOT_PARKED
    )


def _noted(message: Turn) -> Turn:
    return _waiting(message)._replace(kind=NotedPayload.kind, blame=0, deaths=0)


def _merged(turn: Turn) -> Turn:
    waiting = _waiting(turn)
    return waiting._replace(status="merged", position=None, ready_at=None, merged="", backups="")


def _with_merged(earlier: Sequence[Turn], turn: Turn) -> Turn:
    ids = [id_ for each in earlier for id_ in (*each.merged.split(), each.id)]
    begun = (each.public_id for each in (*earlier, turn) if each.attempt or each.first_id)
    return turn._replace(merged=" ".join([*ids, *turn.merged.split()]), first_id=next(begun, ""))


def _queued(snapshot: Snapshot, turn: Turn, offset: int = 1) -> Turn:
    if snapshot.head.staff_ref and turn.kind == MessagePayload.kind:
        turn = _noted(turn)
    now, is_follow_up = snapshot.now(), turn.status == AWAITS_SUBSCRIPTION
    ahead_by = 0 if kind_of(turn).has_users_handler else STAFF_AHEAD_BY
    return turn._replace(
        status=AWAITS_SUBSCRIPTION if is_follow_up else "waiting",
        position=snapshot.head.last + offset - ahead_by,
        ready_at=None if is_follow_up else now,
        arrived_at=turn.arrival or None,
        queued_at=now,
        started_at=None,
        deaths=0,
        blame=0,
        releases=0,
        outage_since=None,
        outage_tries=0,
        needs_operator=False,
        expires_at=None,
        follow_ups="",
    )


def _requeued(snapshot: Snapshot, turns: Sequence[Turn], after: int = 0) -> Updates:
    merged, backups, queue = _by_status(turns)
    queue.sort(key=lambda turn: turn.arrival)
    return [(turn, turn._replace(expires_at=None)) for turn in (*merged, *backups)] + [
        (turn, _queued(snapshot, turn, offset)._replace(failures=0))
        for offset, turn in enumerate(queue, after + 1)
    ]


def _started(snapshot: Snapshot, turn: Turn, lease: LeaseTerms) -> Turn:
    now = snapshot.now()
    return turn._replace(
        status="running",
        owner=lease.owner,
        ready_at=None,
        lease_until=now + lease.length,
        started_at=now,
        blame_if_killed=0,
        attempt=turn.attempt + 1,
        **_NOT_PARKED,
    )


def _traceback(error: BaseException) -> str:
    text = redact("".join(traceback.format_exception(error)))
    if len(text) > _MAX_ERROR_LENGTH:
        text = f"{text[: _MAX_ERROR_LENGTH // 2]}\n[...]\n{text[-_MAX_ERROR_LENGTH // 2 :]}"
    return text.encode(errors="backslashreplace").decode()

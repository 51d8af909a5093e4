"""Builds a ``Change`` whose head agrees with its turns."""

from collections.abc import Sequence

from chat_state.stores.records import Change, Snapshot, StoredAction, Turn


def change(
    snapshot: Snapshot,
    *,
    put: Sequence[tuple[Turn | None, Turn, str]] = (),
    update: Sequence[tuple[Turn, Turn]] = (),
    finish: Sequence[Turn] = (),
    forget: Sequence[Turn] = (),
    actions: Sequence[StoredAction] = (),
) -> Change:
    """Build the ``Change`` that adds, updates and removes these turns, with the head to match.

    ``update`` has turns as they are and as they will be. ``put`` has their payloads too, and None
    for a turn that is not there yet. ``finish`` and ``forget`` both remove turns, but only a
    finished turn's event stays a duplicate. Any change to the queue makes the conversation due at
    once. The channel's mode can then set a later time.
    """
    update = [*update, *((old, new) for old, new, _ in put if old)]
    added, updated = tuple(new for old, new, _ in put if not old), tuple(new for _, new in update)
    removed = (*finish, *forget)
    arriving, departing = (*added, *updated), (*removed, *[old for old, _ in update])
    entering = [turn for turn in arriving if turn.position is not None]
    leaving = [turn for turn in departing if turn.position is not None]
    head, now = snapshot.head, snapshot.now()
    finished_events = {turn.id: now + turn.dedup_ttl for turn in finish}
    unfinished = head.unfinished + len(entering) - len(leaving)
    new_timers = [turn.ready_at or 0 for turn in arriving if turn.status == "pending"]
    timers = head.timers + len(new_timers) - [turn.status for turn in departing].count("pending")
    timer_at = _earliest(head.timer_at, *new_timers) if timers > 0 else None
    due_at = snapshot.clock if entering or leaving else _earliest(head.due_at, *new_timers)
    head = head.next_version(
        last=head.last + len(entering),
        unfinished=unfinished,
        waiting=head.waiting + _waiting(entering) - _waiting(leaving),
        # The head outlives every finished event. Were it swept earlier, a stalled process that saw
        # neither could commit against "no head" again, and record that event a second time.
        expires_at=max(head.expires_at, *(finished_events.values() or [now + 1])),
        due_at=due_at if unfinished else timer_at,
        timers=max(timers, 0),
        timer_at=timer_at,
        tenant_ref=added[0].tenant_ref if added and not head.unfinished else head.tenant_ref,
    )
    payloads = {turn.id: payload for _, turn, payload in put}
    return Change(head, added, payloads, updated, removed, finished_events, tuple(actions))


def recount(snapshot: Snapshot, queue: list[Turn]) -> Change:
    """Mend a head that disagrees with its queue, because a record was lost."""
    head = change(snapshot).head._replace(
        last=max([snapshot.head.last, *(turn.own_position for turn in queue)]),
        unfinished=len(queue),
        waiting=_waiting(queue),
        due_at=snapshot.clock if queue or snapshot.soonest else None,
    )
    return Change(head)


def _earliest(*times: float | None) -> float | None:
    return min((time for time in times if time is not None), default=None)


def _waiting(turns: list[Turn]) -> int:
    return len([turn for turn in turns if turn.status != "running"])

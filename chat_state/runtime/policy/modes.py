"""One class for each value of ``concurrency``."""

from typing import ClassVar

from chat_state.runtime.events import kind_of
from chat_state.runtime.policy.bursts import MAX_BURST
from chat_state.stores.changes import change
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Snapshot, Turn


def due_at(turn: Turn, clock: float) -> float:
    """From when the turn may be claimed, once no other turn is in its way."""
    if turn.lease_until is not None:
        return turn.lease_until
    # A turn that was never put off is due even for a worker whose clock is behind.
    ready_at = turn.ready_at or 0
    return ready_at if ready_at > turn.queued_at else min(clock, turn.queued_at)


class Serial:
    """One turn at a time, in the order of arrival. The other modes say how they differ."""

    name: ClassVar[str] = "serial"
    overlaps: ClassVar[bool] = False
    """Whether a turn can start while another is running."""
    has_bursts: ClassVar[bool] = True
    drops: ClassVar[bool] = False
    interrupts: ClassVar[bool] = False

    # Who is next

    def upcoming(self, snapshot: Snapshot) -> Turn | None:
        """The turn to claim next, now or later. All else about the order follows from this."""
        front, soonest = snapshot.front, snapshot.soonest
        # A timer joins no queue. It goes before the messages that came after its time.
        if soonest and soonest.status == "pending":
            return front if front and not _goes_before(soonest, front) else soonest
        return front

    def next_turn(self, snapshot: Snapshot) -> Turn | None:
        """The turn that anyone may claim now."""
        turn = self.upcoming(snapshot)
        return turn if turn and due_at(turn, snapshot.clock) <= snapshot.clock else None

    def may_start(self, snapshot: Snapshot, turn: Turn) -> bool:
        """Whether a turn that has just been queued may start at once."""
        return self.next_turn(snapshot) is turn

    def position_of_timer(self, snapshot: Snapshot) -> int:
        return (snapshot.front.position or 0) - 1 if snapshot.front else snapshot.head.last + 1

    # When that is due

    def timed(self, snapshot: Snapshot, writes: Change) -> Change:
        """Return the change with its head's due time set to the next turn's, if that is known."""
        after = snapshot.after(writes)
        if not after.front or not (turn := self.upcoming(after)):
            return writes
        head = writes.head._replace(due_at=due_at(turn, snapshot.clock), tenant_ref=turn.tenant_ref)
        return writes._replace(head=head)

    def corrected(self, snapshot: Snapshot, woken_for: float | None = None) -> Change | None:
        """When no turn is due, the change that corrects a head which says otherwise.

        It also records ``woken_for``, the time of a wake. None if there is nothing to write.
        """
        head, turn, soonest = snapshot.head, self.upcoming(snapshot), snapshot.soonest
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

    # What an arriving message does

    def blocking_turn(self, snapshot: Snapshot) -> Turn | None:
        """The turn for whose sake a message is dropped, unless ``on_lock_conflict`` objects."""
        return None

    def forced_out(self, snapshot: Snapshot, message: Turn) -> Turn | None:
        """The turn that ends if ``on_lock_conflict`` says "force"."""
        rival = self.blocking_turn(snapshot)
        return rival if rival and kind_of(rival).can_be_forced_out and _will_run(message) else None

    def interrupted(self, snapshot: Snapshot, message: Turn) -> Turn | None:
        """The running turn that stops, and hands its messages on."""
        return None


class Parallel(Serial):
    """Every turn runs as soon as it is due."""

    name, overlaps, has_bursts = "parallel", True, False

    def upcoming(self, snapshot: Snapshot) -> Turn | None:
        turns, clock = filter(None, (snapshot.front, snapshot.soonest)), snapshot.clock
        return min(turns, key=lambda turn: max(clock, due_at(turn, clock)), default=None)

    def may_start(self, snapshot: Snapshot, turn: Turn) -> bool:
        return _will_run(turn)

    def position_of_timer(self, snapshot: Snapshot) -> int:
        return snapshot.head.last + 1


class Interrupt(Serial):
    """A message stops its own actor's running message turn."""

    name, interrupts = "interrupt", True

    def interrupted(self, snapshot: Snapshot, message: Turn) -> Turn | None:
        front = snapshot.front
        if not (front and front.status == "running" and kind_of(front).is_message):
            return None
        # A turn with a step of its own must finish, or its successor would repeat the step. So must
        # one with a full burst, so that someone who never stops writing is still answered.
        must_finish = front.has_own_step or front.message_count >= MAX_BURST
        is_theirs = message.is_by_author_of(front) and _will_run(message)
        return front if is_theirs and not must_finish else None


class Drop(Serial):
    """A message is dropped while a turn is unfinished, unless that has lost its worker."""

    name, drops, has_bursts = "drop", True, False

    def blocking_turn(self, snapshot: Snapshot) -> Turn | None:
        front = snapshot.front
        return None if front and front.has_lost_worker(snapshot.clock) else front


MODES = {mode.name: mode() for mode in (Parallel, Serial, Interrupt, Drop)}


def _goes_before(timer: Turn, front: Turn) -> bool:
    """Whether the timer passes the front turn.

    It never passes a turn of staff's, since a handler's turn behind that may have begun.
    """
    is_new = not front.attempt and kind_of(front).has_users_handler
    return is_new and (timer.ready_at or 0) <= front.queued_at


def _will_run(message: Turn) -> bool:
    """Whether the message is sure to run. A follow-up that awaits a subscription is not."""
    return message.status != AWAITS_SUBSCRIPTION

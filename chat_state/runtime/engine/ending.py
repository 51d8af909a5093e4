"""What becomes of a turn when an attempt has ended."""

from itertools import takewhile
from typing import Literal, NamedTuple

from chat_state.exceptions import LeaseLost, ReplayConflict, StoreUnavailable
from chat_state.runtime.effects import summaries
from chat_state.runtime.effects.lease import Lease
from chat_state.runtime.engine import dependents, transitions, wait_queues
from chat_state.runtime.events import kind_of
from chat_state.runtime.events.failure import FailurePayload
from chat_state.runtime.retry import Pause, is_outage, pause_after, service_of
from chat_state.runtime.setup import Setup
from chat_state.stores.chat.fences import lease_lost
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Change, Head, Snapshot, Turn

# A release uses none of a turn's retries. A turn that is released this many times is the cause, as
# by a write that the store always refuses, and must fail so that someone sees it.
_MAX_RELEASES = 20


class Ending(NamedTuple):
    """How an attempt ended. ``judge`` proposes an ending, and ``settle`` gives the final one."""

    result: Literal["finished", "retrying", "failed", "released", "lost", "interrupted"]
    error: BaseException | None = None
    pause: Pause = Pause(0)
    needs_operator: bool = False
    more: bool = False
    """Whether whoever ran the attempt should go on with the conversation."""

    @property
    def runs_again(self) -> bool:
        """Whether the turn awaits a retry, or its messages await the turn that interrupted it."""
        return self.result in ("retrying", "interrupted")

    @property
    def awaited_service(self) -> str | None:
        """The service that the turn waits for, if it is retrying after an outage."""
        is_waiting = self.result == "retrying" and self.error is not None and is_outage(self.error)
        return service_of(self.error) if is_waiting and self.error is not None else None


def judge(setup: Setup, lease: Lease, error: BaseException | None) -> Ending:
    """Propose an ending, from the handler's error and from what has happened to the lease."""
    if lease.time_left() <= 0:
        return Ending("failed", lease.timeout_error(), needs_operator=True)
    is_lost = lease.refused or (error is not None and lease.stopped.done())
    is_exiting = isinstance(error, SystemExit | KeyboardInterrupt)
    if lease.outage or is_exiting or (is_lost and lease.saw_outage):
        if not is_exiting:
            error = lease.outage or StoreUnavailable(
                f"Turn {lease.turn.id} lost its lease while the store was away, and will run again."
            )
        return Ending("released" if lease.turn.releases + 1 < _MAX_RELEASES else "failed", error)
    if is_lost:
        return Ending("lost", _as_lease_lost(lease, error))
    if error is None:
        return Ending("finished")
    if (pause := pause_after(setup.rules.retry, error, lease.turn)) is None:
        return Ending("failed", error, needs_operator=isinstance(error, ReplayConflict))
    return Ending("retrying", error, pause)


def settle(
    setup: Setup, lease: Lease, ending: Ending, snapshot: Snapshot
) -> tuple[Ending, Change | None]:
    """Return the final ending, and the change that records it if the turn is still ours."""
    turn = snapshot.turn
    # After an outage or an exit, a caller that went on would only meet the same trouble again.
    is_troubled = ending.result == "released" and ending.error is not None
    may_go_on = not (is_troubled and setup.delivery.runs_in_caller())
    if turn and turn.owner == lease.turn.owner:
        writes = _transition(setup, snapshot, turn, ending)
        more = bool(writes and may_go_on and _has_more(setup, writes.head, snapshot.now()))
        return ending._replace(more=more), writes
    error = ending.error if ending.result == "released" else _as_lease_lost(lease, ending.error)
    was_taken_for_dead = turn and turn.deaths > lease.turn.deaths and lease.saw_outage
    if turn and was_taken_for_dead and turn.releases < _MAX_RELEASES:
        theirs = dependents.dependents_of(setup.turns, [turn])
        lost = Ending("lost", error, more=True)
        return lost, transitions.uncount_death(snapshot, turn, theirs)
    status = turn and turn.status
    # A turn that an operator has released from us is not for us to claim again.
    more = snapshot.head.waiting > 0 and status != "waiting" and may_go_on
    return Ending("interrupted" if status == "merged" else "lost", error, more=more), None


def _as_lease_lost(lease: Lease, error: BaseException | None) -> BaseException | None:
    """The error for an inline caller, who would take the handler's own for the turn's failure."""
    if isinstance(error, LeaseLost | SystemExit | KeyboardInterrupt | None):
        return error
    lost = lease_lost(lease.fence)
    lost.__cause__ = error
    return lost


def fail(
    setup: Setup, snapshot: Snapshot, turn: Turn, error: BaseException, *, needs_operator: bool
) -> Change:
    turns, is_news = setup.turns, turn.kind != FailurePayload.kind and not turn.failure_reported
    is_reported = is_news and kind_of(turn).has_users_handler and setup.handlers.has(["on_failure"])
    writes = transitions.fail(
        snapshot,
        setup.rules,
        turn,
        error,
        needs_operator=needs_operator,
        dependents=dependents.dependents_of(turns, [turn]) + _follow_ups(setup, snapshot, turn),
        report=dependents.payload_of(turns, turn) if is_reported else None,
    )
    return summaries.with_removal(turns, turn, writes)


def _transition(setup: Setup, snapshot: Snapshot, turn: Turn, ending: Ending) -> Change | None:
    result, error = ending.result, ending.error
    if result == "finished":
        return dependents.finish(setup.turns, snapshot, turn)
    if result == "released":
        return transitions.release(snapshot, turn, counted=error is not None)
    if result == "lost" or error is None:
        return None
    rules, pause = setup.rules, ending.pause
    if (service := ending.awaited_service) is not None:
        is_parked = wait_queues.is_outage_crowded(setup, service)
        return transitions.await_outage(snapshot, rules, turn, error, pause, is_parked=is_parked)
    if result == "retrying":
        return transitions.retry_later(snapshot, rules, turn, error, pause.usual)
    return fail(setup, snapshot, turn, error, needs_operator=ending.needs_operator)


def _follow_ups(setup: Setup, snapshot: Snapshot, turn: Turn) -> list[Turn]:
    """The follow-ups that a failed message leaves waiting for a subscription.

    The list stops at the next message that may yet subscribe.
    """
    if not kind_of(turn).is_message or snapshot.subscribed or snapshot.head.unfinished < 2:
        return []
    messages = (t for t in setup.turns.unfinished(turn.conversation) if kind_of(t).is_message)
    behind = (each for each in messages if (each.position or 0) > (turn.position or 0))
    return list(takewhile(lambda each: each.status == AWAITS_SUBSCRIPTION, behind))


def _has_more(setup: Setup, head: Head, now: float) -> bool:
    if head.unfinished or head.timer_at is None:
        return bool(head.unfinished)
    return head.timer_at <= now or setup.delivery.needs_wake(head, head.timer_at, now)

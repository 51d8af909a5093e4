"""The lease check, and the step, that go with each write of a turn's."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from chat_state.exceptions import LeaseLost
from chat_state.fields import escape
from chat_state.stores.backend import NOW, Add, Applied, Backend, Guard, Has, Lacks, Refused, Write
from chat_state.stores.kinds import CHUNK, OUTBOX_ITEM, STEP, TURN
from chat_state.stores.records import Chunk, Fence
from chat_state.stores.schema import Condition, Kind

IS_LEASED: Condition = ("lease_until", ">", NOW)


class StepRecorded(Exception):
    """The write was made before, along with its step, so it was not made again."""


class ItemGone(Exception):
    """The write was for an item of the outbox that has been applied, or erased."""


def lease_lost(fence: Fence) -> LeaseLost:
    """The error for a write that this fence has stopped."""
    return LeaseLost(
        f"Turn {fence.turn_id} no longer holds its lease, so nothing was written. "
        "Let this error end the handler."
    )


def holds_lease(fence: Fence) -> Has:
    return Has(TURN, fence.turn_id, (("owner", "=", escape(fence.owner)), IS_LEASED))


def add_step(fence: Fence) -> Add:
    kind: Kind[Any] = CHUNK if type(fence.step) is Chunk else STEP
    return Add(kind, kind.row(fence.step, turn_id=fence.turn_id))


def is_applied(outcome: Applied | Refused, fence: Fence | None) -> bool:
    """Whether a write was applied. Raises if the lease, the step or the outbox item refused it."""
    if isinstance(outcome, Applied):
        return True
    if fence and outcome.guard.kind is TURN:
        raise lease_lost(fence)
    if outcome.guard.kind.parent is TURN:
        raise StepRecorded
    if outcome.guard.kind is OUTBOX_ITEM:
        raise ItemGone
    return False


def write_fenced(
    backend: Backend,
    fence: Fence | None,
    writes: Iterable[Write],
    *,
    before: Sequence[Guard] = (),
    after: Sequence[Guard] = (),
) -> bool:
    """Make writes under the fence's lease, and record its step with them.

    Returns False, and records no step, if a guard ``before`` or ``after`` the fence refuses. Raises
    ``LeaseLost`` unless the lease is live, and ``StepRecorded`` if the step is there.
    """
    guards = [*before]
    if fence:
        guards.append(holds_lease(fence))
        if fence.step:
            writes = chain(writes, [step := add_step(fence)])
            guards.append(Lacks(step.kind, fence.step.id))
    guards += after
    return is_applied(backend.write(guards, writes), fence)

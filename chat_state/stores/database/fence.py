"""The lease check and the step that go with a turn's write."""

from django.db import IntegrityError, connections
from django.db.models import F, QuerySet

from chat_state import models
from chat_state.stores.database.clock import Now, after
from chat_state.stores.database.queries import delete, insert
from chat_state.stores.records import Fence
from chat_state.stores.storage import StepRecorded, lease_lost


def pass_fence(using: str, fence: Fence | None, renew_for: float | None = None) -> None:
    """Lock the turn's row, so that a takeover waits for this transaction or precedes it."""
    if fence is None:
        return
    if not _leased(using, fence).update(lease_until=after(renew_for) or F("lease_until")):
        raise lease_lost(fence)
    _add_step(using, fence)


def pass_fence_without_lock(using: str, fence: Fence) -> None:
    """For a user's transaction, which may stay open, and must not hold up renewals meanwhile.

    The step's key stands in for the lock. It is taken before the lease is checked, so a successor
    that runs the same step waits for this transaction, and is refused if that commits.
    """
    # To check the foreign key, MariaDB would lock the turn's row after all.
    with connections[using].constraint_checks_disabled():
        _add_step(using, fence)
    if not _leased(using, fence).exists():
        raise lease_lost(fence)


def take_back_step(using: str, fence: Fence | None) -> None:
    """For a write that passed the fence, and was then refused."""
    if fence and fence.step:
        delete(models.TurnStep.objects.using(using).filter(id=fence.step.id))


def _leased(using: str, fence: Fence) -> QuerySet[models.Turn]:
    turns = models.Turn.objects.using(using)
    return turns.filter(id=fence.turn_id, owner=fence.owner, lease_until__gt=Now())


def _add_step(using: str, fence: Fence) -> None:
    if step := fence.step:
        try:
            insert(using, models.TurnStep(id=step.id, turn_id=fence.turn_id, value=step.value))
        except IntegrityError:
            raise StepRecorded from None

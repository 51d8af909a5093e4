"""The lease check that opens a turn's write."""

from django.db.models import F

from chat_state import models
from chat_state.stores.database.clock import Now, after
from chat_state.stores.database.queries import insert
from chat_state.stores.records import Fence
from chat_state.stores.storage import lease_lost


def pass_fence(using: str, fence: Fence | None, renew_for: float | None = None) -> None:
    """Lock the turn's row, so that a takeover waits for this transaction or precedes it."""
    if fence is None:
        return
    turn = models.Turn.objects.using(using)
    held = turn.filter(id=fence.turn_id, owner=fence.owner, due_at__gt=Now())
    if not held.update(due_at=after(renew_for) or F("due_at")):
        raise lease_lost(fence)
    if fence.step:
        step = models.TurnStep(id=fence.step.id, turn_id=fence.turn_id, value=fence.step.value)
        insert(using, step, replace=("value",))

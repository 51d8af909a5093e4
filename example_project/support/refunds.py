"""Paying an order back. However often it is asked for and approved, it is paid once."""

from chat_state import Thread
from example_project.support.models import Refund


def settle(thread: Thread, customer: str, order: int, *, approved: bool) -> str:
    """Pay if approved, and say where the order stands. Call this in an atomic step."""
    # The key names the order and not the turn, since two approvals are two turns.
    refunds, key = Refund.objects, f"{customer}:{order}"
    if approved:
        details = {"turn_id": thread.turn_id, "conversation": thread.conversation, "order": order}
        refunds.get_or_create(idempotency_key=key, defaults=details)
    if (refund := refunds.filter(idempotency_key=key).first()) is None:
        return "declined"
    return "refunded" if refund.turn_id == thread.turn_id else "refunded earlier"

"""Paying an order back. However often it is asked for and approved, it is paid once."""

from chat_state import Thread
from example_project.support.models import Refund


def pay(thread: Thread, order: str) -> str:
    """Call this in an atomic step."""
    details = {"turn_id": thread.turn_id, "conversation": thread.conversation, "order": order}
    details["user_id"] = thread.user_id
    # The key names the order and not the turn, since two approvals are two turns.
    key = f"{thread.user_id}:{order}"
    refund, _ = Refund.objects.get_or_create(idempotency_key=key, defaults=details)
    if refund.turn_id == thread.turn_id:
        return f"Order {order} is refunded."
    return f"Order {order} was refunded earlier, and is not paid twice."

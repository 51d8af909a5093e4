"""``delivery="inline"``."""

from chat_state.runtime.delivery.base import Delivery
from chat_state.runtime.delivery.wakes import Wake


class InlineDelivery(Delivery):
    """Turns run in whoever dispatches or resumes."""

    name = "inline"
    answers_caller = True
    needs_auto_resume = True

    def runs_in_caller(self) -> bool:
        return True

    def horizon(self) -> float:
        return 0

    def wake(self, wake: Wake, at: float) -> None:
        """Do nothing: there is no worker. The next event, or resume, finds the turn."""

"""``delivery="background"``. Its broker is a queue in this process, which ``workers`` answers."""

from functools import partial
from time import monotonic

from chat_state.process.heartbeat import heartbeat
from chat_state.process.testing import in_isolated_test
from chat_state.runtime.delivery.base import Delivery
from chat_state.runtime.delivery.wakes import Wake, wakes


class BackgroundDelivery(Delivery):
    name = "background"
    runs_in_pool = True

    def runs_in_caller(self) -> bool:
        return in_isolated_test()

    def may_claim(self) -> bool:
        return wakes.has_room() and not self.runs_in_caller()

    def horizon(self) -> float:
        return 60

    def wake(self, wake: Wake, at: float) -> None:
        put = partial(wakes.put, wake)
        heartbeat.after(at - monotonic(), put) if at > monotonic() else put()

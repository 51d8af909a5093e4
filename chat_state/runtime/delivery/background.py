"""``delivery="background"``. Its broker is a queue in this process, which ``workers`` answers."""

from contextlib import AbstractContextManager, nullcontext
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

    def may_claim(self, *, needs_thread: bool) -> AbstractContextManager[bool]:
        if self.runs_in_caller():
            return nullcontext(False)
        return wakes.reserving_worker(in_thread=needs_thread)

    def horizon(self) -> float:
        return 60

    def wake(self, wake: Wake, at: float) -> None:
        put = partial(wakes.put, wake)
        heartbeat.after(at - monotonic(), put) if at > monotonic() else put()

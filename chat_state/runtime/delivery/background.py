"""``delivery="background"``. Its broker is a queue in this process, which ``workers`` answers."""

import os
from functools import partial
from itertools import count
from queue import PriorityQueue
from time import monotonic
from typing import NamedTuple

from chat_state.process.heartbeat import heartbeat
from chat_state.process.testing import in_isolated_test
from chat_state.process.threads import background_pool
from chat_state.runtime.delivery.base import Delivery
from chat_state.stores.records import Conversation

# Past this, a backlog is kept in the store alone, where any process finds it.
_MAX_QUEUED = 1000


class Wake(NamedTuple):
    conversation: Conversation
    turn_id: str


class Wakes:
    """Holds each wake once, until its worker starts."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._queue: PriorityQueue[tuple[bool, int, Wake]] = PriorityQueue()
        self._numbers, self._unanswered = count(), set[Wake]()

    def put(self, wake: Wake, *, is_overdue: bool = False) -> None:
        """One that is overdue goes before all that are not."""
        if wake not in self._unanswered and (is_overdue or len(self._unanswered) < _MAX_QUEUED):
            self._unanswered.add(wake)
            self._queue.put((not is_overdue, next(self._numbers), wake))

    def take(self) -> Wake:
        return self._queue.get()[-1]

    def answered(self, wake: Wake) -> None:
        self._unanswered.discard(wake)

    @property
    def load(self) -> int:
        """How many turns run in this process's pool, or wait for it."""
        return len(self._unanswered) + background_pool.load


wakes = Wakes()


class BackgroundDelivery(Delivery):
    name = "background"
    runs_in_pool = True

    def runs_in_caller(self) -> bool:
        return in_isolated_test()

    def may_claim(self) -> bool:
        return wakes.load < background_pool.limit and not self.runs_in_caller()

    def horizon(self) -> float:
        return 60

    def wake(self, conversation: Conversation, turn_id: str, at: float) -> None:
        put = partial(wakes.put, Wake(conversation, turn_id))
        heartbeat.after(at - monotonic(), put) if at > monotonic() else put()

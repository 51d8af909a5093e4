"""``delivery="background"``."""

from functools import partial
from time import monotonic

from chat_state.process.heartbeat import heartbeat
from chat_state.process.testing import in_isolated_test
from chat_state.process.threads import background_pool, one_for
from chat_state.runtime.delivery.base import Delivery
from chat_state.stores.records import Conversation

# Past this, a backlog is kept in the store alone, where any process finds it.
_MAX_QUEUED = 1000


class BackgroundDelivery(Delivery):
    """Turns run in a bounded pool of this process."""

    name = "background"
    is_watched = True

    def runs_in_caller(self) -> bool:
        return in_isolated_test()

    def may_claim(self) -> bool:
        has_room = background_pool.load < background_pool.limit
        return has_room and not self.rules.debounce and not self.runs_in_caller()

    def horizon(self) -> float:
        return 60

    def wake(self, conversation: Conversation, turn_id: str, at: float) -> None:
        if at > monotonic():
            heartbeat.after(at - monotonic(), partial(self.wake, conversation, turn_id, 0))
        else:
            self._queue((conversation.key, turn_id), ahead=False)

    def wake_overdue(self, conversation: Conversation) -> None:
        self._queue((conversation.key, ""), ahead=True)

    def _queue(self, wake: tuple[str, str], *, ahead: bool) -> None:
        queued = one_for(self, "queued", dict[tuple[str, str], None])

        def answer() -> None:
            queued.pop(wake, None)
            self.answer(*wake)

        if wake not in queued and (ahead or len(queued) < _MAX_QUEUED):
            queued[wake] = None
            background_pool.start(answer, ahead=ahead)

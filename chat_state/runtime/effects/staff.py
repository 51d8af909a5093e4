"""``thread.ask_for_staff``."""

from functools import partial

from chat_state.runtime.effects.base import Effect
from chat_state.runtime.effects.log import Record

MAX_REASON = 2000


class StaffRequests(Effect[str]):
    """They are matched by their order. None is made twice: staff may have dealt with it since."""

    kind = "staff"

    def identify(self, request: str) -> str:
        return self._log.next_id(self.kind)

    def apply(self, request: str, call: str) -> Record:
        write = partial(self._storage.chats.ask_for_staff, conversation=self._conversation)
        self._log.write(partial(write, reason=request), record := self._log.record(self.kind, call))
        return record

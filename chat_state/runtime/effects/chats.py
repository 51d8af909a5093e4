"""A thread's writes to its chat's record: ``set_title`` and ``ask_for_staff``."""

from abc import abstractmethod
from functools import partial

from chat_state.exceptions import InvalidValue
from chat_state.runtime.effects.base import Effect
from chat_state.runtime.effects.log import Record
from chat_state.runtime.events.fields import check_text
from chat_state.stores.records import Fence

MAX_TITLE, MAX_REASON = 500, 2000


def check_title(title: object) -> str:
    """Check a title's length, and return it as one line with single spaces."""
    if len(text := check_text(title)) > MAX_TITLE:
        raise InvalidValue(f"A title has at most {MAX_TITLE} characters, not {len(text):,}.")
    return " ".join(text.split())


class _ChatWrite(Effect[str]):
    """A write to the chat's record, which a rerun matches by its order.

    A rerun never repeats it, since someone may have changed the record in between.
    """

    @abstractmethod
    def _write(self, text: str, fence: Fence | None) -> None: ...

    def identify(self, request: str) -> str:
        return self._log.next_id(self.kind)

    def apply(self, request: str, call: str) -> Record:
        self._log.write(partial(self._write, request), record := self._log.record(self.kind, call))
        return record


class Titles(_ChatWrite):
    kind = "title"

    def _write(self, text: str, fence: Fence | None) -> None:
        self._storage.chats.set_title(fence, self._conversation, text)


class StaffRequests(_ChatWrite):
    kind = "staff"

    def _write(self, text: str, fence: Fence | None) -> None:
        self._storage.chats.ask_for_staff(fence, self._conversation, text)

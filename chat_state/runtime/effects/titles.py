"""``thread.set_title``."""

from functools import partial

from chat_state.exceptions import InvalidValue
from chat_state.runtime.effects.base import Effect
from chat_state.runtime.effects.log import Record
from chat_state.runtime.events.fields import check_text

MAX_TITLE = 500


def check_title(title: object) -> str:
    """It becomes one line."""
    if len(text := check_text(title)) > MAX_TITLE:
        raise InvalidValue(f"A title has at most {MAX_TITLE} characters, not {len(text):,}.")
    return " ".join(text.split())


class Titles(Effect[str]):
    """They are matched by their order. None is made twice, since the user may have renamed it."""

    kind = "title"

    def identify(self, request: str) -> str:
        return self._log.next_id(self.kind)

    def apply(self, request: str, call: str) -> Record:
        write = partial(self._storage.chats.set_title, conversation=self._conversation)
        self._log.write(partial(write, title=request), record := self._log.record(self.kind, call))
        return record

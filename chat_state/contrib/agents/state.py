"""What an agent keeps from turn to turn, beside its messages.

The state is in the note of each answer, so an edit rolls it back with the transcript.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from chat_state import Thread
from chat_state.contrib.agents.notes import Note, note_of
from chat_state.process.waiting import run_on_loop
from chat_state.runtime.effects.entries import AGENT_NOTE, STATE
from chat_state.runtime.transcripts import public
from chat_state.stores.codec import dump
from chat_state.stores.records import Entry

# A large state stays only in the newest _COPIES answers. Otherwise one that grows with each turn
# would take room in the square of their number.
_LARGE, _COPIES = 2000, 5


class KeptState:
    """The JSON that an agent keeps between turns, for one framework and one run's ``name``."""

    def __init__(self, thread: Thread, owner: str) -> None:
        self._effects, self._owner = thread.effects, owner
        self.note: Note = {}
        """The fields to add to the note of the answer's entry."""

    async def read(self) -> dict[str, Any]:
        """Return the state of the newest answer that the turn sees and that has any.

        This also removes the oldest copy of a large state.
        """
        return await run_on_loop(self._read)

    async def read_latest(self) -> dict[str, Any]:
        """Return the state that ``set`` would replace, which a later turn may have written."""

        def read() -> dict[str, Any]:
            return self._first_state(self._with_state(self._effects.entries.before_next(8)))

        return await run_on_loop(self._effects.log.read, read)

    def set(self, state: dict[str, Any]) -> None:
        """Set the state, which is stored once the run has its answer."""
        self.note = {STATE: {self._owner: state}}

    def _read(self) -> dict[str, Any]:
        found = self._effects.log.read(self._newest)
        if len(found) == _COPIES:
            entry, data = found[-1]
            if len(dump(data[AGENT_NOTE].pop(STATE))) > _LARGE:
                self._effects.entries.replace_data(entry, data)
        return self._first_state(found)

    def _newest(self) -> list[tuple[Entry, Any]]:
        read = self._effects.entries.newest_first
        entries = read(4 * _COPIES, across_conversations=False, everyone=True)
        return [*islice(self._with_state(entries), _COPIES)]

    def _with_state(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Any]]:
        for entry in entries:
            shown = public(entry) if entry.role == "assistant" else None
            if shown and self._owner in note_of(shown).get(STATE, ()):
                yield entry, shown.data

    def _first_state(self, found: Iterable[tuple[Entry, Any]]) -> dict[str, Any]:
        return next((dict(data[AGENT_NOTE][STATE][self._owner]) for _, data in found), {})

"""What an agent keeps from turn to turn, beside its messages.

Each run writes its state once, as an entry before its answer. So no rerun applies it twice or moves
it, and an edit rolls it back with the transcript.
"""

from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any, NamedTuple

from chat_state import Thread
from chat_state.contrib.agents.notes import STATE, Notes
from chat_state.process.waiting import run_on_loop
from chat_state.runtime.effects.entries import ONLY_WORDS, note_in
from chat_state.runtime.transcripts import public
from chat_state.stores.codec import dump
from chat_state.stores.records import Entry

# A large state stays only in the newest _COPIES entries. Otherwise one that grows with each turn
# would take room in the square of their number.
_LARGE, _COPIES = 2000, 5
_ENTRIES_OF_A_TURN = 4


class Stored(NamedTuple):
    """A state, and the time at which it was written."""

    values: dict[str, Any]
    at: float


class KeptState:
    """The JSON that an agent keeps between turns, for one framework and one run's ``name``."""

    def __init__(self, thread: Thread, notes: Notes, owner: str) -> None:
        self._effects, self._notes, self._owner = thread.effects, notes, owner

    async def read(self) -> Stored:
        """Return the state as it was when the turn started.

        This also removes the oldest copy of a large state.
        """
        return await run_on_loop(self._read)

    async def changed_since(self, at: float) -> dict[str, Any]:
        """Return the newest state, from any turn, or {} if it is older than ``at``."""

        def read() -> dict[str, Any]:
            entries = self._entries(_ENTRIES_OF_A_TURN, with_later=True)
            found = self._states_in(takewhile(lambda entry: entry.created_at >= at, entries))
            return next((values for _, values in found), {})

        return await run_on_loop(self._effects.log.read, read)

    async def write(self, state: dict[str, Any]) -> None:
        """Store the run's state, unless an earlier attempt has."""
        if state:
            note: dict[str, Any] = {STATE: {self._owner: state}, ONLY_WORDS: True}
            await self._notes.write(STATE, **note)

    def _read(self) -> Stored:
        def newest() -> list[tuple[Entry, dict[str, Any]]]:
            return [*islice(self._states_in(self._entries(_ENTRIES_OF_A_TURN * _COPIES)), _COPIES)]

        found = self._effects.log.read(newest)
        if len(found) == _COPIES and len(dump(found[-1][1])) > _LARGE:
            self._effects.entries.remove_for_good(found[-1][0])
        return next((Stored(values, entry.created_at) for entry, values in found), Stored({}, 0))

    def _entries(self, count: int, *, with_later: bool = False) -> Iterator[Entry]:
        return self._effects.entries.newest_first(
            count, across_conversations=False, everyone=True, with_later=with_later
        )

    def _states_in(self, entries: Iterator[Entry]) -> Iterator[tuple[Entry, dict[str, Any]]]:
        for entry in (each for each in entries if each.summary_in):
            if values := note_in(public(entry).data).get(STATE, {}).get(self._owner):
                yield entry, values

"""What an agent keeps from turn to turn, beside its messages.

The state is in the note of each answer, so an edit rolls it back with the transcript.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, takewhile
from typing import Any

from chat_state import Thread
from chat_state.process.waiting import run_on_loop
from chat_state.runtime.effects import summaries
from chat_state.runtime.effects.entries import AGENT_NOTE, STATE, note_in
from chat_state.runtime.transcripts import public
from chat_state.stores.codec import dump
from chat_state.stores.records import Entry

# A large state stays only in the newest _COPIES answers. Otherwise one that grows with each turn
# would take room in the square of their number.
_LARGE, _COPIES = 2000, 5


State = dict[str, Any]


class KeptState:
    """The JSON that an agent keeps between turns, for one framework and one run's ``name``."""

    def __init__(self, thread: Thread, run_id: str, owner: str) -> None:
        self._effects, self._run_id, self._owner = thread.effects, run_id, owner
        self._change: tuple[float, Callable[[State], State]] | None = None

    async def read(self) -> tuple[State, float]:
        """Return the state as it was when the turn started, and the time of its answer.

        This also removes the oldest copy of a large state.
        """
        return await run_on_loop(self._read)

    def set(self, read_at: float, apply_to: Callable[[State], State]) -> None:
        """Set the state, which is stored with the run's answer.

        Others may have answered during an approval, before a retry, or beside this turn. So
        ``apply_to`` gets the newest state since the time that ``read`` gave, or {} if there is
        none, and returns it with the run's changes. It may be called more than once.
        """
        self._change = read_at, apply_to

    def append_answer(self, text: str, data_with: Callable[[dict[str, Any]], Any]) -> None:
        """Append the answer's entry. ``data_with`` adds fields to its note, and gives its data.

        A rerun keeps the state that an earlier attempt's answer has. An answer whose state builds
        on a later turn's goes to the end of the transcript, where the next turn looks for it.
        It blocks.
        """
        entries = self._effects.entries
        answered = self._change and self._earlier_answer()
        if not self._change or (answered and entries.keeps_its_place(answered)):
            note = note_in(public(answered).data) if answered else {}
            kept = {STATE: note[STATE]} if STATE in note else {}
            entries.append(text, "assistant", data_with(kept))
            return
        read_at, apply_to = self._change
        turns, turn_id = self._effects.context.setup.turns, self._effects.log.turn_id
        is_outdated = partial(summaries.is_outdated, turns, turn_id)

        def read_data() -> Any:
            if self._effects.log.read(is_outdated):  # Or a parallel turn could build on the state.
                return data_with({})
            newest, at = self._effects.log.read(lambda: self._newest_since(read_at))
            if at > read_at:
                entries.append_at_end_from_now()
            is_applied = answered and at > answered.created_at  # Later turns have built on it.
            return data_with({STATE: {self._owner: newest if is_applied else apply_to(newest)}})

        entries.append_after_others(text, read_data)

    def _earlier_answer(self) -> Entry | None:
        for entry in self._effects.entries.of_earlier_attempts():
            note = note_in(public(entry).data) if entry.role == "assistant" else {}
            if note.get("run") == self._run_id and "asked" not in note:
                return entry
        return None

    def _read(self) -> tuple[State, float]:
        found = self._effects.log.read(
            lambda: [*islice(self._with_state(self._entries(4 * _COPIES)), _COPIES)]
        )
        found.sort(key=lambda each: -each[0].created_at)  # A retried turn's may be out of order.
        if len(found) == _COPIES:
            entry, data = found[-1]
            if len(dump(data[AGENT_NOTE].pop(STATE))) > _LARGE:
                self._effects.entries.replace_data(entry, data)
        return self._first_of(found)

    def _newest_since(self, at: float) -> tuple[State, float]:
        entries = takewhile(lambda entry: entry.created_at >= at, self._entries(4, with_later=True))
        # A write that has lost its reply is tried again, and may find its own answer.
        others = (e for e in self._with_state(entries) if e[1][AGENT_NOTE]["run"] != self._run_id)
        return self._first_of(others)

    def _entries(self, page_size: int, *, with_later: bool = False) -> Iterator[Entry]:
        return self._effects.entries.newest_first(
            page_size, across_conversations=False, everyone=True, with_later=with_later
        )

    def _with_state(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Any]]:
        for entry in entries:
            shown = public(entry) if entry.role == "assistant" else None
            if shown and self._owner in note_in(shown.data).get(STATE, ()):
                yield entry, shown.data

    def _first_of(self, found: Iterable[tuple[Entry, Any]]) -> tuple[State, float]:
        states = ((data[AGENT_NOTE][STATE][self._owner], e.created_at) for e, data in found)
        return next(states, ({}, 0))

"""Records what each summary stands for, and leaves out one that would hide anything else."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import tee
from typing import Any

from chat_state import Thread, TranscriptEntry
from chat_state.contrib.agents.dialect import Dialect
from chat_state.stores.records import Entry

COMPACTED = "compacted"
"""The mark of a note whose messages stand for all before them."""
COVERS = "covers"
"""The key in a summary's note for what its run had read: other turns' entries ``until`` a time, and
those of its own ``turns``. ``waiting`` names the runs that had a call with no result."""
NotedEntry = tuple[Entry, TranscriptEntry, dict[str, Any]]


class Coverage:
    """What one run has read. ``earlier`` is what ``so_far`` gave in the turn that asked, if any."""

    def __init__(
        self, thread: Thread, dialect: Dialect, run_id: str = "", earlier: Any = None
    ) -> None:
        self._thread, self._dialect, self._run_id, self._earlier = thread, dialect, run_id, earlier
        self.waiting_runs: set[str] = set()
        """The other runs that have a call with no result in the history, and may yet go on."""

    def so_far(self) -> dict[str, Any]:
        """Return which entries the run has read. It blocks."""
        setup, _, _, log = self._thread.effects.context
        first_start = partial(setup.turns.first_start, log.turn_id)
        earlier: dict[str, Any] = self._earlier or {"until": log.read(first_start), "turns": []}
        return earlier | {"turns": [*earlier["turns"], self._thread.turn_id]}

    def of_summary(self) -> dict[str, Any]:
        """Return the fields for the note of a summary that the run has made. It blocks."""
        return {COVERS: self.so_far() | {"waiting": sorted(self.waiting_runs)}}

    def without_partial_summaries(self, newest_first: Iterator[NotedEntry]) -> Iterator[NotedEntry]:
        """Leave out each summary that does not stand for just what comes before it here.

        It would hide an entry that its run had not read, or the result of a call that was waiting.
        For a retried turn, it may also be newer than an entry that follows it.
        """
        later_runs, later_at = {self._run_id}, math.inf
        while each := next(newest_first, None):
            record, entry, note = each
            if covers := note.get(COVERS):
                newest_first, ahead = tee(newest_first)
                other = next((r for r, e, _ in ahead if e.turn_id not in covers["turns"]), None)
                has_missed = other and other.created_at > covers["until"]
                if has_missed or later_at < covers["until"] or later_runs & {*covers["waiting"]}:
                    note = self._without_summary(note)
                else:
                    self.waiting_runs.update(covers["waiting"])
            later_runs.add(note.get("run", ""))
            later_at = min(later_at, record.created_at)
            yield record, entry, note

    def _without_summary(self, note: dict[str, Any]) -> dict[str, Any]:
        if note.get("mark") == COMPACTED or note["framework"] != self._dialect.name:
            return note | {"parts": [], "mark": None}
        without = self._dialect.without_summary
        left = (p if "result" in p else {"message": without(p["message"])} for p in note["parts"])
        return note | {"parts": [part for part in left if any(part.values())]}

"""Records what each summary stands for, and leaves out one that would hide anything else."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice, tee
from typing import Any

from chat_state import Thread, TranscriptEntry
from chat_state.contrib.agents.dialect import Dialect
from chat_state.contrib.agents.message_ids import MessageIds
from chat_state.stores.records import Entry

COMPACTED = "compacted"
"""The mark of a note whose messages stand for all before them."""
BEFORE = "before"
"""The key in such a note for the time of the first entry that it does not stand for, if any."""
IS_GROUP = "is_group"
"""True in such a note if the users' messages after it have their speakers' names."""
FOLLOWS_SUMMARY = "follows_summary"
"""Set on reading, in the note of an entry that a later summary has left as it was."""
COVERS = "covers"
"""The key in a summary's note for what its run had read: other turns' entries ``until`` a time, and
those of its own ``turns``. ``waiting`` names the runs that might still go on."""
_MOST_CHECKED = 2000
NotedEntry = tuple[Entry, TranscriptEntry, dict[str, Any]]


class Coverage:
    """What one run has read. ``earlier`` is what ``so_far`` gave in the turn that asked, if any."""

    def __init__(
        self, thread: Thread, dialect: Dialect, run_id: str = "", earlier: Any = None
    ) -> None:
        self._thread, self._dialect, self._run_id, self._earlier = thread, dialect, run_id, earlier
        self.waiting_runs: set[str] = set()
        """The other runs in the history that have an open question, or a call with no result."""
        self.ids = MessageIds()

    def so_far(self) -> dict[str, Any]:
        """Return which entries the run has read. It blocks."""
        setup, _, _, log = self._thread.effects.context
        first_start = partial(setup.turns.first_start, log.turn_id)
        earlier: dict[str, Any] = self._earlier or {"until": log.read(first_start), "turns": []}
        return earlier | {"turns": [*earlier["turns"], self._thread.turn_id]}

    def of_summary(self) -> dict[str, Any]:
        """Return the fields for the note of a summary that the run has made. It blocks."""
        return {COVERS: self.so_far() | {"waiting": sorted(self.waiting_runs)}}

    def with_usable_summaries(self, newest_first: Iterator[NotedEntry]) -> Iterator[NotedEntry]:
        """Leave out the summaries that do not fit, and put each other just after what it covers."""
        held: dict[float, NotedEntry] = {}
        for record, entry, note in self._without_misfits(newest_first):
            for at in sorted((at for at in held if at > record.created_at), reverse=True):
                yield held.pop(at)
            if note.get("mark") == COMPACTED and BEFORE in note:
                moved = record._replace(created_at=note[BEFORE])
                held.setdefault(moved.created_at, (moved, entry, note))
            else:
                yield record, entry, note | {FOLLOWS_SUMMARY: True} if held else note
        yield from (held[at] for at in sorted(held, reverse=True))

    def _without_misfits(self, newest_first: Iterator[NotedEntry]) -> Iterator[NotedEntry]:
        """Leave out each summary that does not stand for just what it would hide.

        It would hide an entry that its run had not read, or what a waiting run has done since. For
        a retried turn, it may also stand for an entry that follows it.
        """
        later_runs, oldest_later = {self._run_id}, math.inf
        while each := next(newest_first, None):
            record, entry, note = each
            if covers := note.get(COVERS):
                newest_first, older = tee(newest_first)
                has_gone_on = not later_runs.isdisjoint(covers["waiting"])
                if has_gone_on or oldest_later < covers["until"] or self._hides(note, older):
                    note = self.without_summary(note)
                else:
                    self.waiting_runs.update(covers["waiting"])
            if "asked" in note and note["run"] not in later_runs:
                self.waiting_runs.add(note["run"])
            later_runs.add(note.get("run", ""))
            oldest_later = min(oldest_later, record.created_at)
            yield record, entry, note

    def _hides(self, note: dict[str, Any], older: Iterator[NotedEntry]) -> bool:
        """Whether a summary would hide an entry that was written after its run had begun."""
        covers = note[COVERS]
        others = (record for record, entry, _ in older if entry.turn_id not in covers["turns"])
        if self._thread.effects.entries.has_late_answers:  # Any of them may be the newest.
            return any(each.created_at > covers["until"] for each in islice(others, _MOST_CHECKED))
        if BEFORE in note:  # All that it hides is older than a message that its run had read.
            return False
        return any(each.created_at > covers["until"] for each in islice(others, 1))

    def without_summary(self, note: dict[str, Any]) -> dict[str, Any]:
        """Return a note with only what it has beside its summary."""
        if note.get("mark") == COMPACTED or note["framework"] != self._dialect.name:
            return note | {"parts": [], "mark": None}
        without = self._dialect.without_summary
        left = (p if "result" in p else {"message": without(p["message"])} for p in note["parts"])
        return note | {"parts": [part for part in left if any(part.values())]}

"""Lets a rerun read a value as the earlier attempts did, and repeat none of their writes.

A write's step also holds the reads that came before it. Until a rerun has passed every recorded
write, it is given those reads. After that it reads the present.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from operator import itemgetter
from typing import Any

from chat_state.runtime.steps.log import Record, StepLog
from chat_state.stores.ids import digest, state_tag
from chat_state.stores.records import Fence

Save = Callable[[Fence | None, str | None, str | None], bool]
"""Takes a fence, a value, and the tag that the stored value must have, if any."""


@dataclass
class _Reads:
    """The reads between two writes. They are found by that, so one read more shifts no others."""

    id: str
    count: int = 0
    changes: list[tuple[int, str | None]] = field(default_factory=list)
    """The number of each read that gave something new, and what it gave."""

    def add(self, text: str | None) -> None:
        if not self.changes or self.changes[-1][1] != text:
            self.changes.append((self.count, text))
        self.count += 1


class Replay:
    """One value of a conversation, such as its state, as one thread object reads and writes it."""

    def __init__(self, log: StepLog, kind: str, load: Callable[[], str | None], save: Save) -> None:
        self._log, self._kind, self._save = log, kind, save
        self._load = load
        self._mutex, self._order = threading.Lock(), count()
        self._seen: str | None = None
        self._reads: dict[tuple[str, ...], _Reads] = {}
        self._unrecorded: dict[str, _Reads] = {}
        self._earlier_reads: dict[str, list[Any]] = {}
        self._ahead: dict[str, Record] = {}
        """The recorded writes that this attempt has yet to pass, by call, in order."""
        for record in sorted(log.of_kind(kind).values(), key=itemgetter("order")):
            self._drop(record["replaces"])
            self._ahead[record["call"]] = record
            self._earlier_reads |= record["reads"]
        log.on_skip.append(self._on_skip)

    def present(self) -> str | None:
        """The stored value, whatever the earlier attempts read."""
        return self._log.read(self._load)

    def read(self, present: Callable[[], str | None] | None = None) -> str | None:
        """What an earlier attempt read at this point, or else the stored value."""
        with self._mutex:
            if (reads := self._reads.get(self._log.within)) is None:
                reads = self._begin_reads()
            earlier = self._ahead and self._earlier_reads.get(reads.id)
        if earlier:
            text = earlier[bisect_right(earlier, reads.count, key=itemgetter(0)) - 1][1]
        else:
            text = (present or self.present)()
        with self._mutex:
            self._seen = state_tag(text)
            if self._log.lease:
                reads.add(text)
                if not earlier:
                    self._unrecorded[reads.id] = reads
        return text  # type: ignore[no-any-return]

    def set(self, text: str | None) -> bool:
        """Replace the value. False if it was read, and someone else has changed it since."""
        call, earlier = self._begin_write("set")
        if earlier and earlier["after"] == state_tag(text):
            self._pass(earlier)
            return True
        # This overwrites whatever the earlier attempts went on to write, so that is no conflict.
        expected, overwritten = self._seen, dict(self._ahead)
        for record in overwritten.values():
            if expected is not None and record["before"] in (None, expected):
                expected = record["after"]
        saved = self._write(call, text, expected, before=self._seen, replaces=[*overwritten])
        if earlier and not saved:
            self._earlier_reads = {}  # A handler that catches the conflict needs the present.
        return saved

    def begin_update(self) -> tuple[str, Record | None]:
        """The id of a read-and-write call, and its record if an earlier attempt made it."""
        call, earlier = self._begin_write("update")
        if earlier:
            self._pass(earlier)
        return call, earlier

    def update(self, call: str, before: str | None, after: str | None) -> bool:
        """Write what that call made of the present. False if the present has changed."""
        # A set that the earlier attempt made before this point must now be made again, after it.
        sets = [
            other
            for other, record in dict(self._ahead).items()
            if "value" not in record and tuple(record["within"]) == self._log.within
        ]
        tag = state_tag(before)
        return self._write(call, after, tag, before=tag, replaces=sets, value=after)

    def _begin_reads(self) -> _Reads:
        reads = self._reads[self._log.within] = _Reads(self._log.next_id(f"{self._kind} reads"))
        return reads

    def _begin_write(self, verb: str) -> tuple[str, Record | None]:
        with self._mutex:
            if self._log.within not in self._reads:
                self._begin_reads()
            self._begin_reads()
            call = self._log.next_id(f"{verb} {self._kind}")
            return call, self._ahead.get(call)

    def _write(self, call: str, text: str | None, expected: str | None, **fields: Any) -> bool:
        with self._mutex:
            counts = {id_: reads.count for id_, reads in self._unrecorded.items()}
            record: Record = fields | {
                "call": call,
                "order": [self._log.attempt, next(self._order)],
                "after": state_tag(text),
                "reads": {id_: list(reads.changes) for id_, reads in self._unrecorded.items()},
            }
        step = self._log.step(digest(call, str(self._log.attempt)), self._kind, **record)
        if not self._log.write(lambda fence: self._save(fence, text, expected), step):
            return False
        with self._mutex:
            self._drop(record["replaces"])
            self._unrecorded = {
                id_: reads
                for id_, reads in self._unrecorded.items()
                if reads.count != counts.get(id_)
            }
        self._pass(record)
        return True

    def _on_skip(self, record: Record) -> None:
        if self._ahead.get(record.get("call", "")) is record:
            self._pass(record)

    def _pass(self, record: Record) -> None:
        with self._mutex:
            self._drop([record["call"]])
            if self._seen is not None or "value" in record:
                self._seen = record["after"]

    def _drop(self, calls: list[str]) -> None:
        for call in calls:
            self._ahead.pop(call, None)

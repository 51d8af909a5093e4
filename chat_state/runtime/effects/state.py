"""A conversation's state and subscription, which a rerun reads as the earlier attempts did.

A write's record also holds the reads that came before it. Until a rerun has passed every recorded
write, it is given those reads. After that it reads the present.
"""

import threading
from abc import abstractmethod
from bisect import bisect_right
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from chat_state.exceptions import ReplayConflict, StateConflict
from chat_state.runtime.effects.base import Context, Effect
from chat_state.runtime.effects.log import Record
from chat_state.stores import records
from chat_state.stores.chat.threads import new_state
from chat_state.stores.codec import readable
from chat_state.stores.ids import digest
from chat_state.stores.records import Fence


class Write(NamedTuple):
    verb: Literal["set", "update"]
    value: str | None = None
    based_on: str | None = None
    """For an update: the stored value that ``value`` was made from."""


@dataclass
class _Reads:
    """The reads of a value between two writes.

    Each such group has its own id, so an extra read in a rerun does not shift the other groups.
    """

    id: str
    count: int = 0
    changes: list[tuple[int, str | None]] = field(default_factory=list)
    """The number of each read that gave something new, and what it gave."""

    def add(self, value: str | None) -> None:
        if not self.changes or self.changes[-1][1] != value:
            self.changes.append((self.count, value))
        self.count += 1


class Value(Effect[Write]):
    """Reads and writes one value of a conversation: its state, or its subscription.

    A rerun matches writes by their order. No write is undone.
    """

    def __init__(self, context: Context, replay_from: int = 0) -> None:
        """Attempts before ``replay_from`` are not replayed, though their updates stay made."""
        super().__init__(context)
        self._mutex, self._replay_from = threading.Lock(), replay_from
        self._seen: str | None = None
        """The tag of the value as this attempt knows it, once it has read it."""
        self._seen_in_replay = False
        self._reads: dict[tuple[str, ...], _Reads] = {}
        self._unrecorded: dict[str, _Reads] = {}
        self._earlier_reads: dict[str, list[Any]] = {}
        for record in self._log.earlier:
            if record["step_kind"] == self.kind and self._is_replayed(record):
                self._earlier_reads |= record["reads"]

    @abstractmethod
    def _load(self) -> str | None: ...

    @abstractmethod
    def _save(self, fence: Fence | None, value: str | None, expected: str | None) -> bool:
        """Store the value. Returns False if ``expected`` is given and is not the stored tag."""

    def present(self) -> str | None:
        return self._log.read(self._load)

    def read(self) -> str | None:
        """What an earlier attempt read at this point, or else the stored value."""
        with self._mutex:
            reads = self._reads.get(self._log.within) or self._begin_reads()
            earlier = self._earlier_reads.get(reads.id)
            earlier = earlier if earlier and any(map(self._is_replayed, self._ahead())) else None
        if earlier:
            value = earlier[bisect_right(earlier, reads.count, key=itemgetter(0)) - 1][1]
        else:
            value = self.present()
        with self._mutex:
            self._seen, self._seen_in_replay = state_tag(value), bool(earlier)
            if self._log.lease:
                reads.add(value)
                if not earlier:
                    self._unrecorded[reads.id] = reads
        return value  # type: ignore[no-any-return]

    def result_of(self, update: Record) -> str | None:
        """Return the result of an update that an earlier attempt has already made."""
        return update["value"] if self._is_replayed(update) else self.read()

    def identify(self, request: Write) -> str:
        with self._mutex:
            if self._log.within not in self._reads:
                self._begin_reads()
            self._begin_reads()
            return self._log.next_id(f"{request.verb} {self.kind}")

    def is_same(self, request: Write, earlier: Record) -> bool:
        is_same_value = self._is_replayed(earlier) and earlier["after"] == state_tag(request.value)
        return request.verb == "update" or is_same_value

    def apply(self, request: Write, call: str) -> Record | None:
        ahead = self._ahead()
        if request.verb == "update":
            # A set that the earlier attempt made before this point must be made again, after it.
            within, tag = self._log.within, state_tag(request.based_on)
            sets = [r["call"] for r in ahead if "value" not in r and tuple(r["within"]) == within]
            fields = {"before": tag, "replaces": sets, "value": request.value}
            return self._write(call, request.value, tag, fields)
        # This overwrites whatever the earlier attempts went on to write, so that is no conflict.
        expected = self._seen
        for record in filter(self._is_replayed, ahead):
            if expected is not None and record["before"] in (None, expected):
                expected = record["after"]
        fields = {"before": self._seen, "replaces": [record["call"] for record in ahead]}
        written = self._write(call, request.value, expected, fields)
        if not written and call in self._log.unreached:
            self._earlier_reads = {}  # A handler that catches the conflict needs the present.
        return written

    def mark_done(self, record: Record) -> None:
        with self._mutex:
            super().mark_done(record)
            if self._is_replayed(record) and (self._seen is not None or "value" in record):
                self._seen = record["after"]
                self._seen_in_replay = record["order"][0] < self._log.attempt

    def _ahead(self) -> list[Record]:
        """The recorded writes that this attempt has yet to pass, in order."""
        return self._log.unreached_of(self.kind)

    def _is_replayed(self, record: Record) -> bool:
        return bool(record["order"][0] >= self._replay_from)

    def _begin_reads(self) -> _Reads:
        reads = self._reads[self._log.within] = _Reads(self._log.next_id(f"{self.kind} reads"))
        return reads

    def _write(
        self, call: str, value: str | None, expected: str | None, fields: Record
    ) -> Record | None:
        with self._mutex:
            counts = {id_: reads.count for id_, reads in self._unrecorded.items()}
            changes = {id_: list(reads.changes) for id_, reads in self._unrecorded.items()}
            record = self._log.record(
                self.kind, call, after=state_tag(value), reads=changes, **fields
            )
        if self._log.lease is None:
            self._setup.note_activity(self._conversation)
        if not self._log.write(lambda fence: self._save(fence, value, expected), record):
            return None
        with self._mutex:
            self._log.forget(*record["replaces"])
            self._unrecorded = {
                id_: reads
                for id_, reads in self._unrecorded.items()
                if reads.count != counts.get(id_)
            }
        return record


class State(Value):
    kind = "state"

    def __init__(self, context: Context) -> None:
        super().__init__(context, context.log.lease.turn.fresh_from if context.log.lease else 0)
        self._last: records.State | None = None
        """What was last loaded or saved."""

    def set(self, value: str | None) -> None:
        if self.perform(Write("set", value)):
            return
        if self._seen_in_replay:
            raise ReplayConflict(
                "The state has changed since an earlier attempt of this turn read it, so the turn "
                "cannot go on from there. Retry it with fresh=True, which runs it on the present "
                "state and keeps its finished steps."
            )
        serial = ', or concurrency="serial"' if self._setup.rules.mode.overlaps else ""
        raise StateConflict(
            "The state has changed since it was read here, so this write would undo another. "
            f"Use thread.update_state(fn){serial}."
        )

    def _load(self) -> str | None:
        self._last = stored = self._storage.threads.state(self._conversation)
        return stored and readable(stored.value)

    def _save(self, fence: Fence | None, value: str | None, expected: str | None) -> bool:
        new = new_state(self._conversation, value)
        if expected is None:
            self._storage.threads.save_state(fence, self._conversation, new)
        elif not self._swap(fence, new, expected):
            return False
        self._last = new
        return True

    def _swap(self, fence: Fence | None, new: records.State | None, expected: str) -> bool:
        """Write ``new`` if the stored value has the tag ``expected``, and return whether it did.

        Someone else's write of an equal value changes the stored record, but is no conflict.
        """
        threads, old = self._storage.threads, self._last

        def is_expected(state: records.State | None) -> bool:
            return state_tag(state and readable(state.value)) == expected

        while not (is_expected(old) and threads.swap_state(fence, self._conversation, old, new)):
            self._last = old = threads.state(self._conversation)
            if not is_expected(old):
                return False
        return True


class Subscription(Value):
    kind = "subscription"

    def set(self, on: bool) -> None:
        self.perform(Write("set", _as_value(on)))

    def _load(self) -> str | None:
        return _as_value(self._storage.threads.is_subscribed(self._conversation))

    def _save(self, fence: Fence | None, value: str | None, expected: str | None) -> bool:
        self._storage.threads.set_subscribed(fence, self._conversation, value is not None)
        return True


def _as_value(is_subscribed: bool) -> str | None:
    return "subscribed" if is_subscribed else None


def state_tag(value: str | None) -> str:
    """Return the digest that stands for a value in a step's record, or "" for no value."""
    return "" if value is None else digest(value)

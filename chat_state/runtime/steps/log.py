"""A turn's steps: those of its earlier attempts, and how this attempt adds its own."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any, TypeVar

from chat_state.runtime.claimed_state import ClaimedState
from chat_state.runtime.lease import Lease
from chat_state.stores.codec import decode, dump
from chat_state.stores.ids import digest
from chat_state.stores.records import EMPTY, Fence, Step

T = TypeVar("T")
Record = dict[str, Any]
"""A step's value. It has a ``step_kind``, and in ``within`` the ``once`` steps around its call."""

FORMAT_1 = "format 1"
"""The kind of a step that has only a bare value, as its ``result``."""

# With the log, since a step may dispatch, and so run another turn inside itself.
_enclosing: ContextVar[tuple["StepLog | None", tuple[str, ...]]]
_enclosing = ContextVar("chat_state_steps", default=(None, ()))


def read_step(text: str) -> Record:
    """A stored step's value."""
    value = decode(text)
    if isinstance(value, dict) and "step_kind" in value:
        return value
    return {"step_kind": FORMAT_1, "within": [], "result": value}


def make_step(step_id: str, kind: str, within: tuple[str, ...], /, **fields: Any) -> Step:
    """A step, as ``read_step`` reads it."""
    return Step(step_id, dump({"step_kind": kind, "within": within, **fields}))


def _order(record: Record) -> list[int]:
    return list(record.get("order", ()))


class StepLog:
    """Outside a turn it has no lease: nothing is fenced or recorded, and nothing came earlier."""

    def __init__(self, lease: Lease | None = None, stored: Mapping[str, str] = EMPTY) -> None:
        self.lease = lease
        self.turn_id = lease.turn.id if lease else ""
        self.attempt = lease.turn.attempt if lease else 0
        self.claimed_state: ClaimedState | None = None
        self.earlier = {step_id: read_step(text) for step_id, text in stored.items()}
        self.unreached = set(self.earlier)
        """The earlier steps that this attempt has not come to, and may never."""
        self.on_skip: list[Callable[[Record], None]] = []
        """Called with each earlier step from inside a ``once`` that this attempt skips."""
        self.on_success: list[Callable[[], None]] = []
        """Called when a rerun's handler has returned, while the lease is still held."""
        self._counters: dict[tuple[str, str], count[int]] = {}
        self._inside: defaultdict[str, list[str]] = defaultdict(list)
        for step_id, record in self.earlier.items():
            for name in record["within"]:
                self._inside[name].append(step_id)

    @property
    def within(self) -> tuple[str, ...]:
        """The names of the ``once`` steps that the caller is in, outermost first."""
        log, names = _enclosing.get()
        return names if log is self else ()

    def of_kind(self, kind: str) -> dict[str, Record]:
        """The earlier steps of one kind, by id."""
        return {id_: record for id_, record in self.earlier.items() if record["step_kind"] == kind}

    def id_in_series(self, series: str, number: int) -> str:
        """The id of a call that is known by its order.

        Each ``once`` counts its own. A rerun skips those, which must not renumber later calls.
        """
        return digest(self.turn_id, self._innermost(), series, str(number))

    def next_id(self, series: str) -> str:
        """The id of the next call in a series."""
        number = next(self._counters.setdefault((self._innermost(), series), count()))
        return self.id_in_series(series, number)

    def step(self, step_id: str, kind: str, **fields: Any) -> Step:
        """A step of this attempt, to give to ``write``."""
        return make_step(step_id, kind, self.within, **fields)

    def write(self, operation: Callable[[Fence | None], T], step: Step | None = None) -> T | bool:
        """Call a storage method under the lease. True if it finds its step recorded already."""
        if self.lease is None:
            return operation(None)
        return self.lease.write(operation, step)

    def read(self, call: Callable[[], T]) -> T:
        """Call a storage method that only reads."""
        return self.lease.call(call) if self.lease else call()

    @contextmanager
    def inside(self, name: str) -> Iterator[None]:
        """Calls in this block belong to the ``once`` step with this name."""
        outer = _enclosing.set((self, (*self.within, name)))
        try:
            yield
        finally:
            _enclosing.reset(outer)

    def unreached_inside(self, name: str) -> list[str]:
        """What a failed run of this ``once`` step left, and the run that completes it did not."""
        return [step_id for step_id in self._inside.get(name, ()) if step_id in self.unreached]

    def skip(self, name: str, completed: Record) -> None:
        """What was done inside this ``once`` step now counts as done by this attempt."""
        inside = self._inside.get(name, [])
        self.unreached -= set(inside).difference(completed.get("unreached", ()))
        for record in sorted(map(self.earlier.__getitem__, inside), key=_order):
            for listener in self.on_skip:
                listener(record)

    def succeed(self) -> None:
        """The handler of a rerun has returned."""
        for listener in self.on_success:
            listener()

    def _innermost(self) -> str:
        return "".join(self.within[-1:])

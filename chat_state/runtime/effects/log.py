"""A turn's steps: the records of what its attempts have done, each committed with its write."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any, TypeVar

from chat_state import telemetry
from chat_state.runtime.effects.lease import Lease
from chat_state.stores.codec import dump, load_json
from chat_state.stores.ids import digest
from chat_state.stores.records import EMPTY, Fence, Step

T = TypeVar("T")
Record = dict[str, Any]
"""A step's value. Each has its ``step_kind``, the ``call`` that it records, its ``order`` among
the turn's steps, and in ``within`` the names of the ``once`` steps around that call."""

# The kinds of step that a turn inherits from a turn that it interrupted. Whatever else the
# interrupted turn did stays done.
_INHERITED = ("action", "timeout")

# The names of the enclosing ``once`` steps. The log is kept with them, since a step may dispatch an
# event, and so run another turn inside itself.
_enclosing: ContextVar[tuple["StepLog | None", tuple[str, ...]]]
_enclosing = ContextVar("chat_state_steps", default=(None, ()))


def read_step(step_id: str, stored: str) -> Record:
    return {"call": step_id, "order": [], **load_json(stored), "id": step_id}


def in_order(stored: Mapping[str, str]) -> list[Record]:
    return sorted((read_step(*step) for step in stored.items()), key=lambda r: r["order"])


class StepLog:
    """Tracks what a turn's earlier attempts did, and records what this attempt does.

    Outside a turn there is no lease: nothing is fenced or recorded, and no attempt came earlier.
    """

    def __init__(
        self,
        lease: Lease | None = None,
        stored: Mapping[str, str] = EMPTY,
        interrupted: Sequence[Mapping[str, str]] = (),
    ) -> None:
        """``interrupted`` has the steps of the turns that were merged into this one."""
        self.lease = lease
        self.turn_id = lease.turn.id if lease else ""
        self.public_id = lease.turn.public_id if lease else ""
        self.tenant = lease.turn.tenant if lease else ""
        self.attempt = lease.turn.attempt if lease else 0
        own, theirs = in_order(stored), (r for steps in interrupted for r in in_order(steps))
        inherited = [r | {"inherited": True} for r in theirs if r["step_kind"] in _INHERITED]
        self.stored_ids = {step_id for steps in (stored, *interrupted) for step_id in steps}
        self._undone = {record["step"] for record in own if record["step_kind"] == "withdrawal"}
        self.earlier = [
            record
            for record in (*inherited, *own)
            if record["step_kind"] != "withdrawal" and record["call"] not in self._undone
        ]
        """What the earlier attempts did, oldest first."""
        self.unreached: dict[str, Record] = {}
        """The last record of each earlier call that this attempt has not made yet."""
        self._inside: defaultdict[str, list[Record]] = defaultdict(list)
        for record in self.earlier:
            self.forget(*record.get("replaces", ()), record["call"])
            self.unreached[record["call"]] = record
            for name in record["within"]:
                self._inside[name].append(record)
        self._counters: dict[tuple[str, str], count[int]] = {}
        self._order = count()

    # Calls

    @property
    def within(self) -> tuple[str, ...]:
        """The names of the ``once`` steps that the caller is in, outermost first."""
        log, names = _enclosing.get()
        return names if log is self else ()

    def call_inside(self, name: str, fn: Callable[..., T], *args: Any) -> T:
        """Call ``fn`` in a tracing span. Its calls belong to the ``once`` step with this name."""
        with self.inside(name), telemetry.step(name):
            return fn(*args)

    def inside(self, name: str) -> AbstractContextManager[None]:
        """Make the calls in a block belong to the ``once`` step with this name, with no span."""
        return self.inside_exactly((*self.within, name))

    @contextmanager
    def inside_exactly(self, names: tuple[str, ...]) -> Iterator[None]:
        """Make the calls in a block belong to exactly these steps, whichever the caller is in."""
        outer = _enclosing.set((self, names))
        try:
            yield
        finally:
            _enclosing.reset(outer)

    def next_id(self, series: str) -> str:
        """Return the id of the next call in a series, which is the same in each attempt.

        Each ``once`` step numbers its calls separately, so a rerun that skips the step does not
        renumber the calls after it.
        """
        innermost = "".join(self.within[-1:])
        number = next(self._counters.setdefault((innermost, series), count()))
        return digest(self.turn_id, innermost, series, str(number))

    def current(self, call: str) -> str:
        """Return the id to use for a call: its own, or a new one if the call has been undone."""
        while call in self._undone:
            call = digest(call, "again")
        return call

    def forget(self, *calls: str) -> None:
        for call in calls:
            self.unreached.pop(call, None)

    def unreached_of(self, *kinds: str) -> list[Record]:
        return [record for record in list(self.unreached.values()) if record["step_kind"] in kinds]

    def unreached_inside(self, name: str) -> list[Record]:
        records = self._inside.get(name, ())
        return [record for record in records if self.unreached.get(record["call"]) is record]

    # Steps

    def record(self, kind: str, call: str, /, **fields: Any) -> Record:
        order = [self.attempt, next(self._order)]
        return {"step_kind": kind, "within": self.within, "call": call, "order": order, **fields}

    def step(self, record: Record) -> Step:
        """Return the ``Step`` to store for a record.

        A call's first step has the call's id, so the store refuses to record it twice.
        """
        call = record["call"]
        step_id = digest(call, str(self.attempt)) if call in self.stored_ids else call
        return Step(step_id, dump(record))

    def withdraw(self, undone: Record) -> Record:
        """Mark a call as undone, and return the record that says so.

        The turn can still die after this, and its next attempt may make the call again.
        """
        self._undone.add(undone["call"])
        self.forget(undone["call"])
        return self.record("withdrawal", digest(undone["call"], "withdrawal"), step=undone["call"])

    def write(self, operation: Callable[[Fence | None], T], record: Record | None) -> T | bool:
        """Call a storage method under the lease. True if it finds its step recorded already."""
        if self.lease is None:
            return operation(None)
        return self.lease.write(operation, self.step(record) if record else None)

    def read(self, call: Callable[[], T]) -> T:
        """Call a storage method that only reads."""
        return self.lease.call(call) if self.lease else call()

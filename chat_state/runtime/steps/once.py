"""``thread.once``: a named piece of a handler that no rerun repeats."""

import threading
from collections.abc import Callable
from inspect import isawaitable, iscoroutine
from itertools import count
from typing import Any

from chat_state.exceptions import ChatStateError, InvalidValue
from chat_state.process.callers import Caller
from chat_state.process.transactions import open_transactions
from chat_state.runtime import telemetry
from chat_state.runtime.lease import Lease
from chat_state.runtime.steps.log import Record, StepLog, read_step
from chat_state.runtime.steps.results import Result
from chat_state.stores import StateStore
from chat_state.stores.arguments import check_key
from chat_state.stores.ids import digest
from chat_state.stores.records import Step
from chat_state.stores.storage import StepRecorded, TransactionLost


class Once:
    """Runs one attempt's named steps."""

    def __init__(self, log: StepLog, store: StateStore) -> None:
        self._log, self._store, self._turns = log, store, store.storage.turns
        self._mutex = threading.Lock()
        self._taken: set[str] = set()
        self._provisional: set[str] = set()
        """Atomic steps that ran in the handler's own transaction, which may have rolled back."""
        log.on_skip.append(self._on_skip)

    async def run(
        self, caller: Caller, name: str, fn: Callable[[], Any], returns: Any, atomic: bool
    ) -> Any:
        """Call ``fn`` and record that, unless an earlier attempt did."""
        if (lease := self._log.lease) is None:
            raise ChatStateError(
                "once() belongs to a turn. Outside one, use store.set_if_absent()."
            )
        name = check_key(name, "A step's name")
        if not callable(fn):
            raise InvalidValue(f"once({name!r}, fn) takes a function: write lambda: ... around it.")
        result, step_id = Result(name, returns), self._id_of(name)
        self._take(name, atomic)
        try:
            await caller.store(self._prepare, lease, name, atomic)
            if record := self._log.earlier.get(step_id):
                self._log.skip(name, record)
            elif atomic:
                record = await caller.user(self._run_atomically, lease, name, step_id, fn, result)
            else:
                with self._log.inside(name), telemetry.step(name):
                    value = await caller.user(fn)
        except BaseException:
            self._taken.discard(name)
            raise
        if record is None:
            # Even with no result to keep: the effect has happened, and must not repeat.
            record = result.keep(value)
            await caller.store(lease.record, self._step(name, step_id, record))
        return result.give(record)

    def has_run(self, name: str) -> bool:
        """Whether an earlier attempt completed this step."""
        return self._id_of(name) in self._log.earlier

    def _id_of(self, name: str) -> str:
        return digest(self._log.turn_id, "once", name)

    def _take(self, name: str, atomic: bool) -> None:
        with self._mutex:
            if name in self._taken or (name in self._provisional and not atomic):
                raise _used_twice(name)
            self._taken.add(name)

    def _step(self, name: str, step_id: str, record: Record) -> Step:
        unreached = self._log.unreached_inside(name)
        return self._log.step(step_id, "once", name=name, unreached=unreached, **record)

    def _on_skip(self, record: Record) -> None:
        if record["step_kind"] == "once":
            self._taken.add(record["name"])

    def _prepare(self, lease: Lease, name: str, atomic: bool) -> None:
        using, inside = self._turns.using, {each.alias for each in open_transactions()}
        if atomic and using is None:
            raise InvalidValue(
                f"once({name!r}, atomic=True) needs a DatabaseStore. A "
                f"{type(self._store).__name__} cannot record the step in the same transaction as "
                "your rows."
            )
        if inside and not atomic:
            raise InvalidValue(
                f"once({name!r}) is inside an atomic() block, whose rollback would undo the step's "
                "rows and leave it recorded. Move it out of the block, or pass atomic=True."
            )
        if others := inside - {using}:
            raise InvalidValue(
                f"once({name!r}, atomic=True) commits on the store's database {using!r}, but is "
                f"inside an atomic() block on {min(others)!r}. Move it out of the block."
            )
        lease.confirm()

    def _run_atomically(
        self, lease: Lease, name: str, step_id: str, fn: Callable[[], Any], result: Result
    ) -> Record:
        tries = count()

        def transaction() -> Record:
            # The connection may have been lost after the commit.
            if next(tries) and (stored := lease.contents().steps.get(step_id)):
                return read_step(stored)
            with self._turns.users_transaction(lease.turn.id) as add_step:
                with self._log.inside(name), telemetry.step(name):
                    value = _not_awaitable(name, fn())
                record = result.keep(value)
                result.give(record)  # If this raises, the rows go too, and the step can run again.
                lease.fenced(add_step, self._step(name, step_id, record))
            return record

        try:
            record = lease.call(transaction, on=TransactionLost)
        except StepRecorded:
            if name in self._provisional:
                raise _used_twice(name) from None
            # A worker that we took for dead has committed the step after all. Ours rolled back.
            return read_step(lease.contents().steps[step_id])
        if open_transactions():
            self._provisional.add(name)
            self._taken.discard(name)
        return record


def _not_awaitable(name: str, value: object) -> object:
    if not isawaitable(value):
        return value
    if iscoroutine(value):
        value.close()
    raise InvalidValue(
        f"once({name!r}, atomic=True) takes a sync function: Django has no async transactions."
    )


def _used_twice(name: str) -> InvalidValue:
    return InvalidValue(
        f"This turn has a step named {name!r} already. Give each its own name, "
        'such as f"refund {order}".'
    )

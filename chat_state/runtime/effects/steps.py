"""``thread.once``: a named piece of a handler that no rerun repeats."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import isawaitable, iscoroutine
from itertools import count
from typing import Any, NamedTuple

from chat_state.exceptions import ChatStateError, InvalidValue, LeaseLost
from chat_state.process.transactions import open_transactions
from chat_state.process.user_code import call_user
from chat_state.runtime.effects.base import Context, Effect
from chat_state.runtime.effects.lease import Lease
from chat_state.runtime.effects.log import Record, read_step
from chat_state.runtime.effects.results import ResultType
from chat_state.runtime.effects.showing import Showing
from chat_state.stores.arguments import check_key
from chat_state.stores.backend import TransactionLost
from chat_state.stores.changes import change
from chat_state.stores.chat.fences import StepRecorded
from chat_state.stores.ids import digest
from chat_state.stores.records import Change, Snapshot


class Once(NamedTuple):
    name: str
    is_own: bool = True
    """False for the steps of our own modules, which do not keep a turn from being interrupted."""
    result: Record | None = None


class Steps(Effect[Once]):
    """Runs ``once`` steps, which a rerun matches by name.

    Skipping a step also skips everything that was done inside it.
    """

    kind = "once"

    def __init__(
        self, context: Context, others: Mapping[str, Effect[Any]], showing: Showing
    ) -> None:
        super().__init__(context)
        self._others, self._showing, self._mutex = others, showing, threading.Lock()
        self._taken: set[str] = set()
        self._provisional: set[str] = set()
        """Atomic steps that ran in the handler's own transaction, which may have rolled back."""
        self.last_execution: str | None = None
        """Names the user's last step, and the attempt in which that step really ran."""
        self.streams_begun = 0
        self._unsaved: list[tuple[Once, Record]] = []
        self._has_own_step = bool(self._log.lease and self._log.lease.turn.has_own_step)

    def run(
        self,
        name: str,
        fn: Callable[[], Any],
        returns: Any = ...,
        *,
        atomic: bool = False,
        is_own: bool = True,
        has_effect: bool = True,
    ) -> Any:
        """Call ``fn`` and record that, unless an earlier attempt did.

        The lease is checked first, unless ``fn`` has no effect: the record's write checks it too.
        """
        lease, name = self._checked(name, fn)
        request, result = Once(name, is_own), ResultType(name, returns)
        self._take(name, atomic)
        try:
            self._check_transactions(name, atomic)
            if has_effect:
                lease.confirm()
            call, record = self.begin(request)
            if record:
                self._showing.repeat(record)
            elif atomic:
                # Do this before the step runs, since the step's commit cannot go through the
                # conversation's head.
                self._prevent_interruption(request)
                record = call_user(self._run_atomically, lease, name, call, fn, result)
            else:
                value = self._log.call_inside(name, call_user, fn)
        except BaseException:
            self._taken.discard(name)
            raise
        if record is None:
            # Even with no result to keep: the effect has happened, and must not repeat.
            record = result.keep(value)
            self.finish(request._replace(result=record), call)
        if is_own:
            self._note_execution(name, record)
        return result.give(record)

    def begin_stream(self, name: str, fn: object) -> list[Any] | None:
        """Begin a stream step, and return its items if an earlier attempt read them all.

        Otherwise this returns None, and the caller must call ``end_stream``.
        """
        lease, name = self._checked(name, fn)
        self._take(name, atomic=False)
        try:
            self._check_transactions(name, atomic=False)
            lease.confirm()
        except BaseException:
            self._taken.discard(name)
            raise
        self.streams_begun += 1
        _, record = self.begin(Once(name))
        self._note_execution(name, record or {})
        if record is None:
            return None
        self._showing.repeat(record)
        items: list[Any] = ResultType(name, ...).give(record)
        return items

    def end_stream(self, name: str, items: list[Any] | None) -> None:
        """Record a stream step's items. None means that it was cut short, and may begin again."""
        if items is None:
            self._taken.discard(name)
        else:
            request = Once(name, is_own=False, result={"result": items})
            self.finish(request, self._log.current(self.identify(request)))

    def _checked(self, name: str, fn: object) -> tuple[Lease, str]:
        if (lease := self._log.lease) is None:
            raise ChatStateError(
                "once() belongs to a turn. Outside one, use store.set_if_absent()."
            )
        name = check_key(name, "A step's name")
        if not callable(fn):
            raise InvalidValue(f"once({name!r}, fn) takes a function: write lambda: ... around it.")
        return lease, name

    def _note_execution(self, name: str, record: Record) -> None:
        [attempt, *_] = record.get("order") or [self._log.attempt]
        self.last_execution = f"{attempt} {name}"

    def summary_of(self, name: str) -> Record:
        """Return the record of a finished ``log.inside(name)`` block, for the caller to store."""
        return self._record(name, "", {})

    def skip(self, summary: Record) -> None:
        """Skip the block behind a ``summary_of`` record: keep what an earlier attempt did in it."""
        self._showing.repeat(summary)
        self.mark_done(summary)

    def has_run(self, name: str) -> bool:
        """Whether an earlier attempt completed this step."""
        return self.identify(Once(name)) in self._log.stored_ids

    def identify(self, request: Once) -> str:
        return digest(self._log.turn_id, self.kind, request.name)

    def apply(self, request: Once, call: str) -> Record:
        """Record a step that has run. If the store is down, ``save_unsaved`` tries again later."""
        assert self._log.lease and request.result
        record = self._record(request.name, call, request.result)
        self._unsaved.append((request, record))
        self._prevent_interruption(request)
        self._log.write(self._storage.turns.add_step, record)
        self._unsaved.remove((request, record))
        return record

    def save_unsaved(self, lease: Lease) -> None:
        for request, record in self._unsaved:
            with suppress(LeaseLost, StepRecorded):
                self._prevent_interruption(request)
                self._storage.turns.add_step(lease.fence._replace(step=self._log.step(record)))

    def mark_done(self, record: Record) -> None:
        super().mark_done(record)
        for inner in self._log.unreached_inside(record["name"]) if "name" in record else ():
            if inner["id"] in record.get("unreached", ()):
                continue
            if effect := self._others.get(inner["step_kind"]):
                effect.mark_done(inner)
            elif inner["step_kind"] == self.kind:
                self._log.forget(inner["call"])
                self._taken.add(inner["name"])

    def _record(self, name: str, call: str, result: Record) -> Record:
        """Build a step's record. Its ``unreached`` lists the calls that only failed runs made."""
        unreached = [record["id"] for record in self._log.unreached_inside(name)]
        fields = result | self._showing.fields_for(name)
        return self._log.record(self.kind, call, name=name, unreached=unreached, **fields)

    def _prevent_interruption(self, request: Once) -> None:
        """Mark the turn as having run a user's step, so that no new message interrupts it.

        The write goes through the head, so a message that arrives meanwhile comes wholly before or
        after it.
        """
        if request.is_own and self._setup.rules.mode.interrupts and not self._has_own_step:
            self._has_own_step = self._mark_turn(has_own_step=True)

    def allow_stop(self) -> None:
        """Let a Stop end this click's turn. Call this once what was decided has been done."""
        if self._log.lease and not self._log.lease.turn.has_acted:
            self._mark_turn(has_acted=True)

    def _mark_turn(self, **flags: Any) -> bool:
        def transition(snapshot: Snapshot) -> Change:
            update = [(turn, turn._replace(**flags))] if (turn := snapshot.turn) else []
            return change(snapshot, update=update)

        return self._change_turns(transition, None, self._log.turn_id)

    def _take(self, name: str, atomic: bool) -> None:
        with self._mutex:
            if name in self._taken or (name in self._provisional and not atomic):
                raise _used_twice(name)
            self._taken.add(name)

    def _check_transactions(self, name: str, atomic: bool) -> None:
        using, inside = self._storage.turns.using, {each.alias for each in open_transactions()}
        if atomic and using is None:
            raise InvalidValue(
                f"once({name!r}, atomic=True) needs a DatabaseStore. A "
                f"{type(self._setup.store).__name__} cannot record the step in the same "
                "transaction as your rows."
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

    def _run_atomically(
        self, lease: Lease, name: str, call: str, fn: Callable[[], Any], result: ResultType
    ) -> Record:
        tries = count()

        def transaction() -> Record:
            # The connection may have been lost after the commit.
            if next(tries) and (stored := lease.contents().steps.get(call)):
                return read_step(call, stored)
            with self._storage.turns.users_transaction() as add_step:
                value = self._log.call_inside(name, lambda: _not_awaitable(name, fn()))
                record = result.keep(value)
                result.give(record)  # If this raises, the rows go too, and the step can run again.
                lease.fenced(add_step, self._log.step(self._record(name, call, record)))
            return record

        try:
            record = lease.call(transaction, on=TransactionLost)
        except StepRecorded:
            if name in self._provisional:
                raise _used_twice(name) from None
            # A worker that we took for dead has committed the step after all. Ours rolled back.
            return read_step(call, lease.contents().steps[call])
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

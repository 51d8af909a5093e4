"""A thread's writes: fenced by the lease, and not repeated when the turn runs again."""

from collections.abc import Callable
from contextvars import ContextVar
from itertools import count
from typing import Any, TypeVar

from chat_state.exceptions import ChatStateError, InvalidValue
from chat_state.process.callers import Caller
from chat_state.runtime.lease import Lease
from chat_state.stores.arguments import check_key
from chat_state.stores.codec import decode, dump, encode
from chat_state.stores.ids import digest
from chat_state.stores.records import Fence, Step

T = TypeVar("T")

# Calls inside a `once` step are counted apart. A rerun skips them, and that must not shift the
# numbers of the calls after them. It holds a turn's id and the step's name, since a step may
# dispatch, and so run another turn inside itself.
_enclosing: ContextVar[tuple[str, str]] = ContextVar("chat_state_step", default=("", ""))


class Steps:
    """Outside a turn: nothing to fence, and no rerun."""

    def write(self, operation: Callable[[Fence | None], T]) -> T:
        """Call a storage method."""
        return operation(None)

    def in_order(self, kind: str, result: T, operation: Callable[[Fence | None], object]) -> T:
        """Do the next write of this kind, or return what an earlier attempt's call returned."""
        operation(None)
        return result

    async def once(self, caller: Caller, name: str, fn: Callable[[], Any]) -> Any:
        """For ``Thread.once``."""
        raise ChatStateError("once() belongs to a turn. Outside one, use store.set_if_absent().")


class TurnSteps(Steps):
    """Inside a turn."""

    def __init__(self, lease: Lease, turn_id: str, done: dict[str, str]) -> None:
        self._lease, self._turn_id, self._done = lease, turn_id, done
        self._counters: dict[tuple[str, str], count[int]] = {}

    def write(self, operation: Callable[[Fence | None], T]) -> T:
        return self._lease.write(operation)

    def in_order(self, kind: str, result: T, operation: Callable[[Fence | None], object]) -> T:
        turn_id, step = _enclosing.get()
        series = (step if turn_id == self._turn_id else "", kind)
        step_id = digest(
            self._turn_id, *series, str(next(self._counters.setdefault(series, count())))
        )
        if step_id in self._done:
            self._lease.renew()
            return decode(self._done[step_id])  # type: ignore[no-any-return]
        self._lease.write(operation, Step(step_id, dump(result)))
        return result

    async def once(self, caller: Caller, name: str, fn: Callable[[], Any]) -> Any:
        step_id = digest(self._turn_id, "once", check_key(name, "A step's name"))
        if not callable(fn):
            raise InvalidValue(f"once({name!r}, fn) takes a function: write lambda: ... around it.")
        await caller.store(self._lease.renew)
        if step_id not in self._done:
            outer = _enclosing.set((self._turn_id, name))
            try:
                result = await caller.user(fn)
            finally:
                _enclosing.reset(outer)
            await caller.store(self._record, step_id, name, result)
        return decode(self._done[step_id])

    def _record(self, step_id: str, name: str, result: object) -> None:
        try:
            value = encode(result)
        except InvalidValue as error:
            self._record(step_id, name, None)  # Its effect has happened, and must not repeat.
            raise InvalidValue(
                f"Step {name!r} ran, but its result cannot be kept. {error}"
            ) from None
        self._lease.renew(Step(step_id, value))
        self._done[step_id] = value

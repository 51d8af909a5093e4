"""``Effect``: the rule by which a rerun skips, applies or undoes each write."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from chat_state.runtime.effects.log import Record, StepLog
from chat_state.runtime.events.payload import Speaker
from chat_state.runtime.setup import Setup
from chat_state.stores.records import Change, Conversation, Fence, Snapshot
from chat_state.stores.storage import Storage

R = TypeVar("R")


class Context(NamedTuple):
    """What all of one thread's effects share."""

    setup: Setup
    conversation: Conversation
    speaker: Speaker
    log: StepLog


class Effect(ABC, Generic[R]):
    """One sort of write that a thread makes. ``R`` is what a handler asks for in one call.

    A call is identified in the same way on every attempt. If an earlier attempt made it, it is
    skipped, and otherwise applied. When the turn succeeds, the calls that only its failed attempts
    made are undone.
    """

    kind: str
    """The ``step_kind`` of its records."""

    def __init__(self, context: Context) -> None:
        self._setup, self._conversation, self._speaker, self._log = context

    @property
    def _storage(self) -> Storage:
        return self._log.lease.storage if self._log.lease else self._setup.storage

    @abstractmethod
    def identify(self, request: R) -> str:
        """The id of this call."""

    def is_same(self, request: R, earlier: Record) -> bool:
        """Whether the earlier attempt's call with that id did what is asked for now."""
        return True

    @abstractmethod
    def apply(self, request: R, call: str) -> Record | None:
        """Make the write, together with its record. None if it was refused."""

    def undo(self, record: Record) -> None:
        """Undo a call that the successful attempt did not make. By default this does nothing."""

    def mark_done(self, record: Record) -> None:
        """Note that this attempt has applied or skipped the call, so that it is not undone."""
        self._log.forget(record["call"])

    def begin(self, request: R) -> tuple[str, Record | None]:
        """Return the call's id, and the earlier attempt's record if the call is to be skipped."""
        call = self._log.current(self.identify(request))
        earlier = self._log.unreached.get(call)
        if earlier and self.is_same(request, earlier):
            self.mark_done(earlier)
            return call, earlier
        return call, None

    def finish(self, request: R, call: str) -> Record | None:
        if record := self.apply(request, call):
            self.mark_done(record)
        return record

    def perform(self, request: R) -> Record | None:
        call, earlier = self.begin(request)
        return earlier or self.finish(request, call)

    def _change_turns(
        self,
        transition: Callable[[Snapshot], Change | None],
        record: Record | None,
        turn_id: str = "",
        action_id: str = "",
    ) -> bool:
        """Commit through the conversation's head. False if the transition changed nothing."""

        def write(fence: Fence | None) -> bool:
            def decide(snapshot: Snapshot) -> tuple[bool, Change | None]:
                if (writes := transition(snapshot)) is None:
                    return False, None
                return True, self._setup.rules.mode.timed(snapshot, writes)._replace(fence=fence)

            return self._storage.turns.transact(self._conversation, decide, turn_id, action_id)

        return self._log.write(write, record)

    def _wake_for_timer(self) -> None:
        # Unless turns overlap, no timer can fire before this turn ends, and its end wakes a worker.
        if self._log.lease is None or self._setup.rules.mode.overlaps:
            self._setup.wake(self._conversation)

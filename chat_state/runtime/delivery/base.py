"""What the turn engine asks of a delivery."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import ClassVar

from chat_state.exceptions import InvalidValue, StoreUnavailable
from chat_state.log import logger
from chat_state.process.transactions import defer_to_commit
from chat_state.runtime.delivery.wakes import Wake
from chat_state.runtime.policy.modes import due_at
from chat_state.runtime.policy.rules import Rules
from chat_state.runtime.retry import Retry
from chat_state.stores import StateStore
from chat_state.stores.chat.turns import TurnStorage
from chat_state.stores.records import Change, Conversation, Head, Scope, Snapshot, Turn

# By how much a worker's clock may make a delayed wake early.
_CLOCK_SLACK = 2.0


class Delivery(ABC):
    """Gets one channel's stored turns to a worker. It only wakes: the store is the queue."""

    name: ClassVar[str]
    answers_caller: ClassVar[bool] = False
    """Whether ``dispatch`` gives its caller the outcome of the handler."""
    needs_shared_store: ClassVar[bool] = False
    """Whether the channel's turns run in other processes."""
    runs_in_pool: ClassVar[bool] = False
    """Whether each process answers its own wakes, and looks for due turns by itself."""
    needs_auto_resume: ClassVar[bool] = False
    """Whether web processes must look for due turns, since this delivery does not."""

    def __init__(self, rules: Rules) -> None:
        if rules.debounce and self.answers_caller:
            raise InvalidValue(
                "debounce needs a worker that comes back when the burst is over. "
                "Give the channel delivery='background'."
            )
        # A caller that gets the error can try again itself. With any other delivery, nobody would.
        retry = rules.retry or (None if self.answers_caller else Retry())
        self.rules = rules._replace(retry=retry)
        """The channel's rules, with the defaults that depend on its delivery."""

    @abstractmethod
    def runs_in_caller(self) -> bool:
        """Whether whoever finds a due turn runs it, instead of calling ``wake``."""

    def may_claim(self, *, needs_thread: bool) -> AbstractContextManager[bool]:
        """Whether ``dispatch`` should claim a turn as it records it, and start it in this block."""
        return nullcontext(self.answers_caller)

    @abstractmethod
    def horizon(self) -> float:
        """The most seconds by which a wake can be delayed. Later turns are found when due."""

    @abstractmethod
    def wake(self, wake: Wake, at: float) -> None:
        """Have a worker answer at this ``time.monotonic()``. An empty turn id means any turn.

        It never raises and never waits long, since resume makes up for a wake that is lost.
        """

    def wake_again(self, store: StateStore, scope: Scope, due: Sequence[Conversation]) -> None:
        """Make up for lost wakes, in these conversations."""
        for conversation in due:
            self.wake_next(store.storage.turns, conversation)

    def wake_next(
        self,
        turns: TurnStorage,
        conversation: Conversation,
        turn: Turn | None = None,
        *,
        was_woken: bool = False,
    ) -> None:
        """Wake a worker for the conversation's next turn, at its time. If that fails, resume will.

        ``turn`` is that turn, if it is known and due. ``was_woken``: the caller is answering a
        wake, which may have come a moment early.
        """
        if self.runs_in_caller() or defer_to_commit(partial(self.wake_next, turns, conversation)):
            return
        try:
            decide = partial(self._next_wake, was_woken)
            if found := _now(turn) if turn else turns.transact(conversation, decide):
                self.wake(*found)
        except StoreUnavailable as error:
            logger.warning("Turns of channel %r wait for resume: %s", conversation.channel, error)

    def needs_wake(self, head: Head, at: float, now: float) -> bool:
        """Whether to send a wake for ``at``: not past the horizon, nor if one comes sooner."""
        return at - now <= self.horizon() and not now < (head.woken_for or 0) <= at

    def _next_wake(
        self, was_woken: bool, snapshot: Snapshot
    ) -> tuple[tuple[Wake, float] | None, Change | None]:
        mode, clock, head = self.rules.mode, snapshot.clock, snapshot.head
        if turn := mode.next_turn(snapshot):
            return _now(turn), None
        if was_woken and (head.woken_for or 0) < clock + _CLOCK_SLACK:
            head = head._replace(woken_for=None)
        turn = mode.upcoming(snapshot)
        at = due_at(turn, clock) if turn and turn.status != "running" else None
        if turn is None or at is None or not self.needs_wake(head, at, clock):
            return None, mode.corrected(snapshot)
        # The wake names no turn, since by then another may be the next.
        wake = Wake(snapshot.conversation, "", turn.tenant_ref)
        return (wake, snapshot.read_at + at - clock), mode.corrected(snapshot, at)


def _now(turn: Turn) -> tuple[Wake, float]:
    return Wake(turn.conversation, turn.id, turn.tenant_ref), 0.0

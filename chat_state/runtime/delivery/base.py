"""What the turn engine asks of a delivery."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from chat_state.exceptions import InvalidValue
from chat_state.runtime.config import Rules
from chat_state.runtime.retry import Retry
from chat_state.stores import StateStore
from chat_state.stores.records import Conversation, Scope

Answer = Callable[[str, str], None]
"""What a woken worker calls, with the conversation's key and the turn's id."""


class Delivery(ABC):
    """Gets one channel's stored turns to a worker. It only wakes: the store is the queue."""

    name: ClassVar[str]
    answers_caller: ClassVar[bool] = False
    """Whether ``dispatch`` gives its caller the outcome of the handler."""
    needs_shared_store: ClassVar[bool] = False
    """Whether its turns run in other processes."""
    is_watched: ClassVar[bool] = False
    """Whether each process looks for its due turns by itself."""

    def __init__(self, rules: Rules, answer: Answer) -> None:
        if rules.debounce and self.answers_caller:
            raise InvalidValue(
                "debounce needs a worker that comes back when the burst is over. "
                "Give the channel delivery='background'."
            )
        # A caller that gets the error can try again itself. With any other delivery, nobody would.
        retry = rules.retry or (None if self.answers_caller else Retry())
        self.rules = rules._replace(retry=retry)
        """The channel's rules, with the defaults that depend on its delivery."""
        self.answer = answer

    @abstractmethod
    def runs_in_caller(self) -> bool:
        """Whether whoever finds a due turn runs it, instead of calling ``wake``."""

    def may_claim(self) -> bool:
        """Whether ``dispatch`` should claim a turn as it records it, to start it here now."""
        return self.answers_caller

    @abstractmethod
    def horizon(self) -> float:
        """For how many seconds it can put a wake off. Later turns are found when they are due."""

    @abstractmethod
    def wake(self, conversation: Conversation, turn_id: str, at: float) -> None:
        """Have a worker answer at this ``time.monotonic()``. With no id, any turn is meant.

        It never raises and never waits long, since resume makes up for a call that is lost.
        """

    def wake_overdue(self, conversation: Conversation) -> None:
        """Wake for one of those that have been due longest: before newer ones, if that can be."""
        self.wake(conversation, "", 0)

    def wake_again(
        self, store: StateStore, scope: Scope, wakes: Sequence[Callable[[], None]]
    ) -> None:
        """Make up for lost wakes. Each of these calls ``wake`` for a conversation that is due."""
        for wake in wakes:
            wake()

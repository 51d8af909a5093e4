"""What the turn engine asks of a delivery."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from chat_state.runtime.config import Rules
from chat_state.runtime.retry import Retry
from chat_state.stores import StateStore
from chat_state.stores.records import Scope, Turn


class Delivery(ABC):
    """Gets one channel's stored turns to a worker. It only wakes: the store is the queue."""

    name: ClassVar[str]
    answers_caller: ClassVar[bool] = False
    """Whether ``dispatch`` gives its caller the outcome of the handler."""
    needs_shared_store: ClassVar[bool] = False
    """Whether its turns run in other processes."""

    def __init__(self, rules: Rules) -> None:
        # A caller that gets the error can try again itself. With any other delivery, nobody would.
        retry = rules.retry or (None if self.answers_caller else Retry())
        self.rules = rules._replace(retry=retry)
        """The channel's rules, with the defaults that depend on its delivery."""

    @abstractmethod
    def runs_in_caller(self) -> bool:
        """Whether whoever finds a due turn runs it, instead of calling ``wake``."""

    @abstractmethod
    def wake(self, turn: Turn, at: float) -> None:
        """Have a worker try to claim the turn at this ``time.monotonic()``, which may be past.

        It never raises and never waits long, since resume makes up for a call that is lost.
        """

    def wake_again(
        self, store: StateStore, scope: Scope, wakes: Sequence[Callable[[], None]]
    ) -> None:
        """Make up for lost wakes. Each of these calls ``wake`` for a conversation that is due."""
        for wake in wakes:
            wake()

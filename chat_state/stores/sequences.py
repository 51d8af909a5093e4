"""The interface behind a store's lists and queues. Each method is one atomic step.

Values are JSON text here, and arguments have been checked.
"""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from chat_state.stores.blocking import MayBlock

SequenceKind = Literal["list", "queue"]
Pushed = tuple[bool, int]


class Bounds(NamedTuple):
    cap: int | None
    evict: bool
    """Whether a full sequence drops its oldest item, or refuses the new one."""
    ttl: float | None = None


class SequenceStorage(MayBlock, ABC):
    """Lists and queues."""

    @abstractmethod
    def push(self, kind: SequenceKind, key: str, value: str, bounds: Bounds) -> Pushed:
        """Append, and return whether it was stored and the length."""

    @abstractmethod
    def slice(self, key: str, start: int, stop: int) -> str:
        """``list[start:stop]``, joined by commas."""

    @abstractmethod
    def trim(self, key: str, length: int) -> None:
        """Keep the newest items of a list. With none left, its expiry goes too."""

    @abstractmethod
    def pop(self, key: str) -> str | None:
        """Take the oldest item of a queue."""

    @abstractmethod
    def put_back(self, key: str, value: str) -> None:
        """Make an item the oldest of a queue again, whatever the queue's size."""

    @abstractmethod
    def depth(self, key: str) -> int:
        """The length of a queue."""

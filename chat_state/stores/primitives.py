"""The eleven methods that every store has, and the two facts about itself that it may give."""

import time
from abc import ABC, abstractmethod
from typing import Any, TypeVar

from chat_state.stores.arguments import Duration

T = TypeVar("T")


class Primitives(ABC):
    """All that locks, lists and the default storage know of a store. Subclass ``StateStore``."""

    @abstractmethod
    def subscribe(self, thread_id: str) -> None:
        """Mark the id as subscribed. This is separate from any channel's subscriptions."""

    @abstractmethod
    def unsubscribe(self, thread_id: str) -> None:
        """Mark the id as not subscribed. Does nothing if it was not."""

    @abstractmethod
    def is_subscribed(self, thread_id: str) -> bool:
        """Whether ``subscribe`` has marked the id."""

    @abstractmethod
    def acquire_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        """Take a free or expired lock, without waiting. Its own holder is refused too."""

    @abstractmethod
    def release_lock(self, key: str, *, owner: str) -> bool:
        """Free the lock, if this owner holds it and it has not expired."""

    @abstractmethod
    def force_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        """Take the lock, whoever holds it. Always returns True."""

    @abstractmethod
    def extend_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        """Make the lock end ``ttl`` from now, if this owner holds it and it has not expired."""

    @abstractmethod
    def get(self, key: str, default: Any = None) -> Any:
        """The value, or ``default`` if it is missing or expired. A stored None is a value."""

    @abstractmethod
    def set(self, key: str, value: T, ttl: Duration | None = None) -> T:
        """Replace the value and its TTL, and return the value."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove the value, and no lock, list or queue of that name."""

    @abstractmethod
    def set_if_absent(self, key: str, value: Any, ttl: Duration | None = None) -> bool:
        """Set a missing or expired key, atomically."""

    def now(self) -> float:
        """The store's clock, in Unix seconds."""
        return time.time()

    def can_renew(self) -> bool:
        """Whether another thread can see what this one writes, and so renew its locks."""
        return True

"""``MemoryStore``: for tests, and the worked example of a store."""

import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from chat_state.stores.arguments import Duration, check_key, optional_seconds, seconds
from chat_state.stores.base import StateStore
from chat_state.stores.codec import decode, encode

T = TypeVar("T")


class _Item(NamedTuple):
    text: str
    expires_at: float


class MemoryStore(StateStore):
    """Lives and dies with its instance, so ``key_prefix`` has nothing to keep apart."""

    durable = False

    def __init__(self, *, key_prefix: str = "chat_state") -> None:
        super().__init__(key_prefix=key_prefix)
        self._mutex = threading.RLock()
        self._subscriptions: set[str] = set()
        self._locks: dict[str, _Item] = {}
        self._values: dict[str, _Item] = {}

    def subscribe(self, thread_id: str) -> None:
        self._subscriptions.add(check_key(thread_id))

    def unsubscribe(self, thread_id: str) -> None:
        self._subscriptions.discard(check_key(thread_id))

    def is_subscribed(self, thread_id: str) -> bool:
        return check_key(thread_id) in self._subscriptions

    def acquire_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        return self._add(self._locks, key, self._item(check_key(owner, "owner"), seconds(ttl)))

    def release_lock(self, key: str, *, owner: str) -> bool:
        with self._mutex:
            if held := self._live(self._locks, key) == check_key(owner, "owner"):
                del self._locks[key]
            return held

    def force_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        with self._mutex:
            self._locks[check_key(key)] = self._item(check_key(owner, "owner"), seconds(ttl))
        return True

    def extend_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        item = self._item(check_key(owner, "owner"), seconds(ttl))
        with self._mutex:
            if held := self._live(self._locks, key) == owner:
                self._locks[key] = item
            return held

    def get(self, key: str, default: Any = None) -> Any:
        text = self._live(self._values, key)
        return default if text is None else decode(text)

    def set(self, key: str, value: T, ttl: Duration | None = None) -> T:
        item = self._item(encode(value), optional_seconds(ttl))
        with self._mutex:
            self._values[check_key(key)] = item
        return value

    def delete(self, key: str) -> None:
        with self._mutex:
            self._values.pop(check_key(key), None)

    def set_if_absent(self, key: str, value: Any, ttl: Duration | None = None) -> bool:
        return self._add(self._values, key, self._item(encode(value), optional_seconds(ttl)))

    # The two below are optional.

    def consume(self, key: str, default: Any = None) -> Any:
        with self._mutex:
            value = self.get(key, default)
            self.delete(key)
            return value

    def sweep(self, kind: str, batch_size: int, dry_run: bool) -> Iterator[int]:
        table = {"locks": self._locks, "values": self._values}.get(kind)
        if table is None:
            yield from super().sweep(kind, batch_size, dry_run)
            return
        with self._mutex:
            expired = [key for key in table if self._live(table, key) is None]
            for key in () if dry_run else expired:
                del table[key]
        yield len(expired)

    def _item(self, text: str, ttl: float | None) -> _Item:
        return _Item(text, math.inf if ttl is None else self.now() + ttl)

    def _live(self, table: dict[str, _Item], key: str) -> str | None:
        item = table.get(check_key(key))
        return item.text if item and item.expires_at > self.now() else None

    def _add(self, table: dict[str, _Item], key: str, item: _Item) -> bool:
        with self._mutex:
            if absent := self._live(table, key) is None:
                table[key] = item
            return absent

"""Transactions over several values, from one lock and a write-ahead record."""

import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from chat_state.exceptions import StoreUnavailable
from chat_state.stores import damage
from chat_state.stores.codec import Envelope
from chat_state.stores.ids import digest, is_digest, new_owner
from chat_state.stores.primitives import Primitives

Name = tuple[str, ...]

# How long a process that dies inside a transaction holds up the others.
LOCK_TTL = 5.0
_WAIT = 6 * LOCK_TTL


def _key(name: Name) -> str:
    """The store key for a name. It is a digest, so that no user's key collides with ours."""
    return f"chat_state:{digest(*name)}"


def is_journal_key(key: object) -> bool:
    return isinstance(key, str) and is_digest(key.removeprefix("chat_state:")) and ":" in key


_LOCK, _PENDING = _key(("lock",)), _key(("pending",))


class Transaction:
    """Reads through to the store, and keeps its writes until the end. None means absent."""

    def __init__(self, store: Primitives, owner: str) -> None:
        self._store, self._owner = store, owner
        self._writes: dict[str, tuple[Any, float | None]] = {}
        self._known: dict[str, Any] = {}
        self._renewed_at = time.monotonic()
        self.now = store.now()

    def get(self, *name: str) -> Any:
        """The value with this name, or None. Callers must not mutate it."""
        key = _key(name)
        if key not in self._known:
            self._keep_lock()
            found = self._store.get(key)
            is_ours = isinstance(found, dict) and "value" in found
            if not (is_ours or found is None):
                damage.report(f"The value {key} is damaged")
            self._known[key] = found["value"] if is_ours else None
        return self._known[key]

    def has(self, *name: str) -> bool:
        return self.get(*name) is not None

    def put(self, name: Name, value: Any, ttl: float | None = None) -> None:
        self._writes[key := _key(name)] = (value, ttl)
        self._known[key] = value

    def delete(self, *name: str) -> None:
        self.put(name, None)

    def recover(self) -> None:
        """Finish the writes of a process that died, or lost the store, halfway through them."""
        if pending := self._store.get(_PENDING):
            self._apply(pending["writes"])
            self._store.delete(_PENDING)

    def commit(self) -> None:
        """Make the writes. Several are first recorded together, for ``recover``."""
        writes = [[key, *write] for key, write in self._writes.items()]
        self._writes.clear()
        if len(writes) > 1:
            self._keep_lock()
            self._store.set(_PENDING, Envelope(writes=writes))
        self._apply(writes)
        if len(writes) > 1:
            self._store.delete(_PENDING)

    def _apply(self, writes: list[list[Any]]) -> None:
        for key, value, ttl in writes:
            self._keep_lock()
            if value is None:
                self._store.delete(key)
            else:
                self._store.set(key, Envelope(value=value), ttl)

    def _keep_lock(self) -> None:
        if time.monotonic() - self._renewed_at > LOCK_TTL / 3:
            self._renewed_at = time.monotonic()
            if not self._store.extend_lock(_LOCK, owner=self._owner, ttl=LOCK_TTL):
                raise StoreUnavailable("This process stalled, and lost the store's lock.")


class Journal:
    """Gives out one store's transactions, one at a time across all processes."""

    def __init__(self, store: Primitives) -> None:
        self._store = store
        self._mutexes: dict[int, threading.Lock] = {}
        self._underway = threading.local()

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """A transaction that commits unless the block raises. A nested one joins the outer."""
        if outer := getattr(self._underway, "transaction", None):
            yield outer
            return
        # Threads queue here instead of polling the store. By pid: a fork may copy it locked.
        with self._mutexes.setdefault(os.getpid(), threading.Lock()):
            owner = self._acquire()
            try:
                transaction = self._underway.transaction = Transaction(self._store, owner)
                transaction.recover()
                yield transaction
                transaction.commit()
            finally:
                self._underway.transaction = None
                self._store.release_lock(_LOCK, owner=owner)

    def _acquire(self) -> str:
        owner, deadline = new_owner(), time.monotonic() + _WAIT
        while not self._store.acquire_lock(_LOCK, owner=owner, ttl=LOCK_TTL):
            if time.monotonic() > deadline:
                raise StoreUnavailable(f"The store's lock was not free within {_WAIT:g} s.")
            time.sleep(random.uniform(0.0005, 0.005))
        return owner

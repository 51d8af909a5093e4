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
from chat_state.stores.ids import digest, new_owner
from chat_state.stores.packing import RecordT, unpack
from chat_state.stores.primitives import Primitives

Name = tuple[str, ...]

# How long a process that dies inside a transaction holds up the others.
LOCK_TTL = 5.0
_WAIT = 6 * LOCK_TTL


def _key(name: Name) -> str:
    """A digest, so that no key of a user's meets one of ours."""
    return f"chat_state:{digest(*name)}"


_LOCK, _PENDING = _key(("lock",)), _key(("pending",))


class Transaction:
    """Reads through to the store, and keeps its writes until the end. None means absent."""

    def __init__(self, store: Primitives, owner: str) -> None:
        self._store, self._owner = store, owner
        self._writes: dict[str, tuple[Any, float | None]] = {}
        self._renewed_at = time.monotonic()
        self.now = store.now()

    def get(self, *name: str) -> Any:
        key = _key(name)
        if key in self._writes:
            return self._writes[key][0]
        self._keep_lock()
        with damage.passing_over(f"The value {key}"):
            found = self._store.get(key)
            return None if found is None else found["value"]
        return None

    def record(self, kind: type[RecordT], *name: str) -> RecordT | None:
        """The record with this name, unless it is missing or damaged."""
        with damage.passing_over(f"The record {_key(name)}"):
            fields = self.get(*name)
            return None if fields is None else unpack(kind, fields)
        return None

    def put(self, name: Name, value: Any, ttl: float | None = None) -> None:
        self._writes[_key(name)] = (value, ttl)

    def delete(self, *name: str) -> None:
        self.put(name, None)

    def roll_back(self) -> None:
        self._writes.clear()

    def recover(self) -> None:
        """Finish the writes of a process that died, or lost the store, halfway through them."""
        if pending := self._store.get(_PENDING):
            self._apply(pending["writes"])
            self._store.delete(_PENDING)

    def commit(self) -> None:
        """Make the writes. Several are first recorded together, for ``recover``."""
        writes = [[key, *write] for key, write in self._writes.items()]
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

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Commits when the block ends, unless it raises."""
        # Threads queue here instead of polling the store. By pid: a fork may copy it locked.
        with self._mutexes.setdefault(os.getpid(), threading.Lock()):
            owner = self._acquire()
            try:
                transaction = Transaction(self._store, owner)
                transaction.recover()
                yield transaction
                transaction.commit()
            finally:
                self._store.release_lock(_LOCK, owner=owner)

    def _acquire(self) -> str:
        owner, deadline = new_owner(), time.monotonic() + _WAIT
        while not self._store.acquire_lock(_LOCK, owner=owner, ttl=LOCK_TTL):
            if time.monotonic() > deadline:
                raise StoreUnavailable(f"The store's lock was not free within {_WAIT:g} s.")
            time.sleep(random.uniform(0.0005, 0.005))
        return owner


class Journaled:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

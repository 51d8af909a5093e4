"""Connections of our own: for our threads, and for callers that are inside a transaction."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend

from chat_state.process.forks import ResetOnFork
from chat_state.process.heartbeat import heartbeat
from chat_state.process.lending import without_pool
from chat_state.process.server_connections import idle_life
from chat_state.process.testing import check_database_allowed
from chat_state.process.threads import ConnectionLimit

# Under the 5 s for which PostgreSQL's DROP DATABASE waits, so a test run can end.
IDLE_LIFE = 2.0
# With the handlers' connections, four processes fit into PostgreSQL's default of 100.
MAX_CONNECTIONS = 8

Key = tuple[str, ...]


class SideConnections(ResetOnFork):
    """Lends a connection for one call, so there are never more connections than calls under way."""

    def _reset(self) -> None:
        self._mutex = threading.Lock()
        self._idle: dict[Key, list[tuple[BaseDatabaseWrapper, float]]] = {}
        self._slots: dict[Key, ConnectionLimit] = {}

    @contextmanager
    def borrow(self, alias: str, timeout: float) -> Iterator[BaseDatabaseWrapper]:
        """A connection to that database, which the ORM can use by its own alias."""
        with self.reserve(alias, timeout) as side:
            connections[side.alias] = side
            try:
                yield side
            finally:
                del connections[side.alias]

    @contextmanager
    def reserve(self, alias: str, timeout: float) -> Iterator[BaseDatabaseWrapper]:
        """Like ``borrow``, but quicker, for a caller that needs no ORM."""
        key = _key(alias)
        slots = self._slots.get(key) or self._slots.setdefault(
            key, ConnectionLimit(MAX_CONNECTIONS)
        )
        slots.acquire(timeout)
        try:
            side = self.take(alias)
            try:
                yield side
            finally:
                self.give_back(alias, side)
        finally:
            slots.release()

    def take(self, alias: str) -> BaseDatabaseWrapper:
        """Take a connection outside the limit. Never blocks, and it may not be connected yet."""
        check_database_allowed(alias)
        with self._mutex:
            idle = self._idle.setdefault(_key(alias), [])
            return idle.pop()[0] if idle else _new_connection(alias)

    def close_idle(self, alias: str | None = None, *, expired_by: float = math.inf) -> None:
        stale = []
        with self._mutex:
            for key, idle in self._idle.items():
                if alias in (None, key[0]):
                    stale += [side for side, until in idle if until <= expired_by]
                    idle[:] = [(side, until) for side, until in idle if until > expired_by]
        for side in stale:
            with suppress(Error):
                side.close()

    def give_back(self, alias: str, side: BaseDatabaseWrapper) -> None:
        if side.connection is None:
            self.close_idle(alias)  # What broke this connection may have broken the idle ones.
            return
        life = idle_life(side.settings_dict, IDLE_LIFE)
        with self._mutex:
            self._idle.setdefault(_key(alias), []).append((side, monotonic() + life))
        heartbeat.after(IDLE_LIFE, self._reap)

    def _reap(self) -> None:
        self.close_idle(expired_by=monotonic())
        if any(self._idle.copy().values()):
            heartbeat.after(IDLE_LIFE / 2, self._reap)


def _key(alias: str) -> Key:
    settings = connections.settings[alias]
    return alias, settings["HOST"], str(settings["PORT"]), str(settings["NAME"])


def _new_connection(alias: str) -> BaseDatabaseWrapper:
    settings: dict[str, Any] = without_pool(connections.settings[alias]) | {"AUTOCOMMIT": True}
    side: BaseDatabaseWrapper = load_backend(settings["ENGINE"]).DatabaseWrapper(
        settings, f"{alias}:chat_state"
    )
    side.inc_thread_sharing()
    return side


side_connections = SideConnections()

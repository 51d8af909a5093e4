"""Connections of our own: for our threads, and for callers that are inside a transaction."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from chat_state.process.heartbeat import heartbeat

# Under the 5 s for which PostgreSQL's DROP DATABASE waits, so a test run can end.
IDLE_LIFE = 2.0


class SideConnections:
    """Lends a connection for one call, so there are never more than calls under way."""

    def __init__(self) -> None:
        self._idle: dict[tuple[str, str], list[tuple[BaseDatabaseWrapper, float]]] = {}
        self._inherited: list[object] = []
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # Closing, or even collecting, a parent's connection would end it for the parent.
        self._inherited.append(self._idle)
        self._idle, self._mutex, self._reaping = {}, threading.Lock(), False

    @contextmanager
    def borrow(self, original: BaseDatabaseWrapper) -> Iterator[BaseDatabaseWrapper]:
        """A connection to the same database, which the ORM can use by its alias."""
        key = (original.alias, str(original.settings_dict["NAME"]))
        with self._mutex:
            idle = self._idle.setdefault(key, [])
            side = idle.pop()[0] if idle else None
        side = side or _copy(original)
        connections[side.alias] = side
        try:
            yield side
        finally:
            del connections[side.alias]
            if side.connection is None:
                self.close_idle()  # What broke this one has broken those.
            else:
                self._give_back(key, side)

    def close_idle(self, idle_for: float = 0.0) -> None:
        """Close those that nobody has used for so many seconds."""
        cutoff = monotonic() - idle_for
        with self._mutex:
            stale = [side for idle in self._idle.values() for side, at in idle if at <= cutoff]
            for idle in self._idle.values():
                idle[:] = [(side, at) for side, at in idle if at > cutoff]
        for side in stale:
            with suppress(Error):
                side.close()

    def _give_back(self, key: tuple[str, str], side: BaseDatabaseWrapper) -> None:
        with self._mutex:
            self._idle[key].append((side, monotonic()))
            if not self._reaping:
                self._reaping = True
                # A beat of its own each time: the one that has just stopped may not be gone yet.
                heartbeat.start(lambda: self._reap(), IDLE_LIFE)  # noqa: PLW0108

    def _reap(self) -> float | None:
        self.close_idle(IDLE_LIFE)
        with self._mutex:
            self._reaping = any(self._idle.values())
            return IDLE_LIFE / 2 if self._reaping else None


def _copy(original: BaseDatabaseWrapper) -> BaseDatabaseWrapper:
    # Django's pool may be full of the very requests that wait for this connection.
    options = {k: v for k, v in original.settings_dict["OPTIONS"].items() if k != "pool"}
    settings = {**original.settings_dict, "OPTIONS": options, "AUTOCOMMIT": True}
    side = type(original)(settings, f"{original.alias}:chat_state")
    side.inc_thread_sharing()
    return side


side_connections = SideConnections()

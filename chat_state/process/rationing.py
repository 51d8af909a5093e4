"""Bounds the connections that handlers open through the ORM, and closes those that sit idle.

Django opens a closed connection again at the next query, so a handler notices only the delay.
"""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, cast
from weakref import WeakSet

from django.conf import settings
from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from chat_state.process.forks import ResetOnFork
from chat_state.process.heartbeat import heartbeat

# With our own connections, four processes leave a quarter of PostgreSQL's 100 to requests.
_MAX_OPEN = 8
# A handler that has made no query for so long is waiting for something, such as a model.
_IDLE_LIFE = 0.5
# Those that are open may be in transactions that wait for us. After this, we open one more.
_LONGEST_WAIT = 10.0
_SESSION_STATE = re.compile(
    r"^\s*(SET(?!\s+(LOCAL|CONSTRAINTS|TRANSACTION))|BEGIN|START|LISTEN|PREPARE|USE|LOCK\s+TABLES"
    r"|CREATE\s+TEMP\w*)\b|advisory_lock|set_config|get_lock",
    re.IGNORECASE,
)


class Rationed(BaseDatabaseWrapper):
    """A connection that another thread may close, whenever that loses nothing."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.used_at = 0.0
        self.has_session_state = False
        """Whether its handler has left something in the session, such as a lock or a setting."""
        self._in_use, self._cursors = threading.RLock(), WeakSet[Any]()
        self.execute_wrappers.append(self._note_statement)

    def close_if_idle(self) -> bool:
        if not self._in_use.acquire(blocking=False):
            return False
        try:
            if is_idle := self._is_idle():
                with suppress(Error):
                    self.close()
            return is_idle
        finally:
            self._in_use.release()

    def _is_idle(self) -> bool:
        if self.in_atomic_block or not self.autocommit or self.has_session_state:
            return False
        # These are psycopg's names, and for a closed cursor also mysqlclient's.
        is_busy = getattr(getattr(self.connection, "info", None), "transaction_status", 0)
        return not is_busy and all(
            getattr(cursor, "closed", False) or cursor.connection is None
            for cursor in self._cursors
        )

    def connect(self) -> None:
        with self._in_use:
            _places.take(self)
            try:
                super().connect()
            finally:
                # What a receiver of connection_created sets, it sets on the next one too.
                self.has_session_state = False
                self._leave_if_closed()

    def close(self) -> None:
        with self._in_use:
            try:
                super().close()
            finally:
                self._leave_if_closed()

    def _leave_if_closed(self) -> None:
        self.used_at = time.monotonic()
        if self.connection is None or self.closed_in_transaction:
            _places.leave(self)

    def cursor(self) -> Any:
        return self._opening(super().cursor)

    def chunked_cursor(self) -> Any:
        return self._opening(super().chunked_cursor)

    def _opening(self, open_cursor: Callable[[], Any]) -> Any:
        with self._in_use:
            self._cursors.add(cursor := open_cursor())
            return cursor

    def set_autocommit(self, *arguments: Any, **options: Any) -> None:
        with self._in_use:
            super().set_autocommit(*arguments, **options)

    def close_if_unusable_or_obsolete(self) -> None:
        with self._in_use:
            super().close_if_unusable_or_obsolete()

    def _note_statement(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        self.has_session_state |= bool(_SESSION_STATE.search(str(sql)))
        try:
            return execute(sql, *rest)
        finally:
            self.used_at = time.monotonic()


class _Places(ResetOnFork):
    def _reset(self) -> None:
        self._open: defaultdict[str, set[Rationed]] = defaultdict(set)
        self._taking: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def take(self, connection: Rationed) -> None:
        others, deadline = self._open[connection.alias], time.monotonic() + _LONGEST_WAIT
        limit = getattr(settings, "CHAT_STATE_MAX_CONNECTIONS", _MAX_OPEN)
        with self._taking[connection.alias]:
            others.discard(connection)
            while len(others) >= limit and time.monotonic() < deadline:
                by_age = sorted(others.copy(), key=lambda each: each.used_at)
                if not any(each.close_if_idle() for each in by_age):
                    time.sleep(0.002)
            others.add(connection)
        heartbeat.after(_IDLE_LIFE, self._close_idle)

    def leave(self, connection: Rationed) -> None:
        self._open[connection.alias].discard(connection)

    def _close_idle(self) -> None:
        for connection in [each for found in list(self._open.values()) for each in found.copy()]:
            if time.monotonic() > connection.used_at + _IDLE_LIFE:
                connection.close_if_idle()
            heartbeat.after(_IDLE_LIFE / 2, self._close_idle)


_places = _Places()


def new_connection(alias: str) -> BaseDatabaseWrapper:
    """One that any thread may use, a thread at a time. SQLite has no limit, so it gets none."""
    connection = connections.create_connection(alias)
    if connection.vendor != "sqlite":
        connection = _rationed(cast(type, type(connection)))(connection.settings_dict, alias)
    connection.inc_thread_sharing()
    return connection


@cache
def _rationed(backend: type[BaseDatabaseWrapper]) -> type[BaseDatabaseWrapper]:
    return type(backend.__name__, (Rationed, backend), {})

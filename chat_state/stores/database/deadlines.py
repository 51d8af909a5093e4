"""Keeps a database that has gone silent from holding a store call for good."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from chat_state.process.heartbeat import heartbeat
from chat_state.process.server_connections import has_unread_data


@contextmanager
def deadline(connection: BaseDatabaseWrapper, timeout: float) -> Iterator[None]:
    """Connect if need be, and cut the connection if a statement takes longer than ``timeout``."""
    if connection.vendor == "sqlite" or connection.in_atomic_block:
        yield
        return
    with (
        _Watchdog(connection, timeout) as watchdog,
        connection.execute_wrapper(watchdog.note_statement),
    ):
        if _is_closed_by_server(connection):
            with suppress(Error):
                connection.close()
        if connection.connection is None:
            _connect(connection, timeout)
        watchdog.note_socket()
        yield


def _is_closed_by_server(connection: BaseDatabaseWrapper) -> bool:
    if connection.connection is None:
        return False
    try:
        return has_unread_data(connection.connection) and not connection.is_usable()
    except connection.Database.Error:  # type: ignore[attr-defined]
        return True


def _connect(connection: BaseDatabaseWrapper, timeout: float) -> None:
    """Connect with our timeout, for this one call, unless the settings have their own."""
    settings = connection.settings_dict
    if settings["OPTIONS"].get("pool"):
        return
    options = {"connect_timeout": max(2, round(min(timeout, 30)))} | settings["OPTIONS"]
    connection.settings_dict = settings | {"OPTIONS": options}
    try:
        connection.ensure_connection()
    finally:
        connection.settings_dict = settings


class _Watchdog:
    """Shuts down the socket of a slow statement, which ends any driver's read.

    PostgreSQL's driver has no read timeout.
    """

    def __init__(self, connection: BaseDatabaseWrapper, timeout: float) -> None:
        self._connection, self._timeout = connection, timeout
        self._active_at: float | None = monotonic()
        self._mutex = threading.Lock()
        self._driver: Any = None
        self._socket = -1

    def __enter__(self) -> "_Watchdog":
        heartbeat.after(self._timeout, self._check)
        return self

    def __exit__(self, *details: object) -> None:
        with self._mutex:
            self._active_at = None
        heartbeat.cancel(self._check)

    def note_statement(self, execute: Callable[..., Any], *statement: Any) -> Any:
        self._active_at = monotonic()
        self.note_socket()
        return execute(*statement)

    def note_socket(self) -> None:
        """Note the socket. In mid-query, mysqlclient answers only the connection's own thread."""
        if (driver := self._connection.connection) is not None and driver is not self._driver:
            with self._mutex, self._connection.wrap_database_errors:
                self._driver, self._socket = driver, driver.fileno()

    def _check(self) -> None:
        if self._connection.vendor == "postgresql":
            with suppress(Error):  # No wrapper sees the statements that set a new connection up.
                self.note_socket()
        with self._mutex:
            if self._active_at is None:
                return
            left = self._active_at + self._timeout - monotonic()
            heartbeat.after(left if left > 0 else self._timeout, self._check)
            if left <= 0 and self._driver is self._connection.connection is not None:
                with suppress(OSError), socket.socket(fileno=os.dup(self._socket)) as duplicate:
                    duplicate.shutdown(socket.SHUT_RDWR)

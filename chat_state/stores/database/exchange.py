"""Sends several statements to PostgreSQL at once, through libpq, and reads their results."""

import asyncio
import select
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from typing import Any, NamedTuple

import psycopg
from django.db.backends.base.base import BaseDatabaseWrapper
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus
from psycopg.pq.abc import PGconn, PGresult
from pydantic_core import from_json

from chat_state.process.waiting import GreenletEvent, in_greenlet
from chat_state.stores.database import prepared

Rows = tuple[list[Any], int]
"""A statement's rows, and how many it has changed."""

_TEXT, _JSON, _UNKNOWN = 25, 114, 0
_SYNC = int(ExecStatus.PIPELINE_SYNC)


class Query(NamedTuple):
    statement: prepared.PreparedStatement
    values: list[bytes | None]
    params: Mapping[str, Any]
    writes: bool = False


class Exchange:
    """One round trip on one connection. psycopg's own pipeline costs several times as much CPU."""

    def __init__(self, side: BaseDatabaseWrapper) -> None:
        self._side = side
        self._pgconn: PGconn = side.connection.pgconn
        kept = vars(side.connection)
        if "chat_state_exchange" not in kept:
            kept["chat_state_exchange"] = set(), Transformer()
        self._prepared: set[str] = kept["chat_state_exchange"][0]
        self._loader = kept["chat_state_exchange"][1]
        self._is_pooled = prepared.is_pooled(side)
        self._sent = self._unanswered_syncs = 0
        self._results: list[PGresult] = []
        self._preparing: dict[int, str] = {}
        self._over, self._heard_at = GreenletEvent(), 0.0
        self._error: Exception | None = None
        self._pgconn.enter_pipeline_mode()

    def add(self, query: Query, *, may_prepare: bool = True) -> int:
        """Queue a query, and return the number of its result."""
        pgconn, (name, _, body, _) = self._pgconn, query.statement
        if self._is_pooled or not may_prepare:
            pgconn.send_query_params(body.encode(), query.values, _types(query))
        else:
            if name not in self._prepared:
                self._prepared.add(name)
                self._preparing[self._sent] = name
                pgconn.send_prepare(_own_name(name), body.encode(), _types(query))
                self._sent += 1
            pgconn.send_query_prepared(_own_name(name), query.values)
        self._sent += 1
        return self._sent - 1

    def sync(self) -> None:
        """Add a sync point. After an error, the server skips all statements up to the next one."""
        self._pgconn.pipeline_sync()
        self._unanswered_syncs += 1

    def finish(self, timeout: float) -> list[PGresult]:
        """Wait for all results, and return them. Call this after a ``sync``."""
        self._heard_at = monotonic()
        self._wait_on_loop(timeout) if in_greenlet() else self._wait_in_thread(timeout)
        if self._error:
            raise self._error
        self._pgconn.exit_pipeline_mode()
        for number, name in self._preparing.items():
            if self._results[number].status != ExecStatus.COMMAND_OK:
                self._prepared.discard(name)
        for result in self._results:
            if result.status == ExecStatus.FATAL_ERROR:
                prepared.note_if_pooled(self._side, _state_of(result))
        return self._results

    def _wait_in_thread(self, timeout: float) -> None:
        poller = select.poll()
        while not self._over.is_set:
            poller.register(
                self._pgconn.socket, select.POLLIN | select.POLLOUT * self._pgconn.flush()
            )
            self._read() if poller.poll(timeout * 1000) else self._time_out(timeout)

    def _wait_on_loop(self, timeout: float) -> None:
        loop, socket = asyncio.get_running_loop(), self._pgconn.socket

        def stop_listening() -> None:
            """Stop watching the socket.

            Urgent after an error: libpq has closed it, and its number may be reused.
            """
            for remove in listening:
                with suppress(OSError):
                    remove(socket)
            listening.clear()

        def read() -> None:
            self._read()
            if self._over.is_set:
                stop_listening()

        def write() -> None:
            with suppress(psycopg.Error):  # The read meets it too.
                if not self._pgconn.flush():
                    loop.remove_writer(socket)
            read()

        listening = [loop.remove_reader]
        if self._pgconn.flush():
            loop.add_writer(socket, write)
            listening.append(loop.remove_writer)
        loop.add_reader(socket, read)
        self._timer = loop.call_later(timeout, self._check_silence, timeout)
        try:
            if not self._pgconn.is_busy():  # To send, libpq has had to read.
                read()
            self._over.wait()
        finally:
            self._timer.cancel()
            stop_listening()

    def _read(self) -> None:
        pgconn, self._heard_at = self._pgconn, monotonic()
        try:
            pgconn.consume_input()
            while self._unanswered_syncs and not pgconn.is_busy():
                if (result := pgconn.get_result()) is None:
                    if pgconn.status == ConnStatus.BAD:
                        raise psycopg.OperationalError(pgconn.get_error_message())
                elif result.status == _SYNC:
                    self._unanswered_syncs -= 1
                else:
                    self._results.append(result)
                    pgconn.get_result()  # The None that ends a statement's results is there.
        except psycopg.Error as error:
            self._error = error
        if self._error or not self._unanswered_syncs:
            self._over.set()

    def _check_silence(self, timeout: float) -> None:
        if (left := self._heard_at + timeout - monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check_silence, timeout)
        else:
            self._time_out(timeout)

    def _time_out(self, timeout: float) -> None:
        if not self._over.is_set:
            self._error = psycopg.OperationalError(f"The server was silent for {timeout:g} s.")
            self._over.set()

    def rows_of(self, result: PGresult) -> Rows:
        if not (result.nfields and result.ntuples):
            return [], result.command_tuples or 0
        if result.nfields == 1 and result.ftype(0) == _JSON:  # This is far quicker than a loader.
            values = [result.get_value(row, 0) for row in range(result.ntuples)]
            return [(value and from_json(value),) for value in values], len(values)
        self._loader.set_pgresult(result)
        rows = self._loader.load_rows(0, result.ntuples, tuple)
        self._loader.set_pgresult(None)
        return rows, len(rows)


@lru_cache(maxsize=1024)
def _own_name(name: str) -> bytes:
    """A statement's name in a pipeline. The one that ``prepared`` keeps takes more parameters."""
    return f"{name}_in_pipeline".encode()


def _types(query: Query) -> list[int]:
    given = map(query.params.get, query.statement.parameters)
    return [_TEXT if isinstance(value, str) else _UNKNOWN for value in given]


def _state_of(result: PGresult) -> str:
    return (result.error_field(DiagnosticField.SQLSTATE) or b"").decode()

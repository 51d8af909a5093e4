"""Sends several transactions to PostgreSQL at once, through libpq, and reads their results."""

import asyncio
import select
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

import psycopg
from django.db.backends.base.base import BaseDatabaseWrapper
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus
from psycopg.pq.abc import PGconn, PGresult

from chat_state.process.waiting import Wakeup, in_greenlet
from chat_state.stores.database import prepared

Rows = tuple[list[Any], int]
"""A statement's rows, and how many it has changed."""

_TEXT, _UNKNOWN = 25, 0


class Query(NamedTuple):
    statement: prepared.Statement
    values: list[bytes | None]
    params: Mapping[str, Any]
    writes: bool = False


class Exchange:
    """One batch on one connection. psycopg's own pipeline costs several times as much CPU."""

    def __init__(self, side: BaseDatabaseWrapper) -> None:
        self._side = side
        self._pgconn: PGconn = side.connection.pgconn
        kept = vars(side.connection)
        self._prepared: set[str] = kept.setdefault("chat_state_pipelined", set())
        self._is_pooled, self._loader = prepared.is_pooled(side), Transformer(side.connection)
        self._count, self._results = 0, list[PGresult]()
        """How many transactions have been added, and the outcome of each that has ended."""
        self._last: PGresult | None = None
        self._preparing: dict[int, str] = {}
        self._has_failed_preparation = False
        self._over, self._heard_at = Wakeup(), 0.0
        self._error: Exception | None = None
        self._pgconn.enter_pipeline_mode()

    def add(self, *queries: Query, may_prepare: bool = True) -> int:
        """One transaction. Gives its number among the results."""
        pgconn, is_named = self._pgconn, may_prepare and not self._is_pooled
        for query in queries:
            if is_named and query.statement.name not in self._prepared:
                self._prepared.add(query.statement.name)
                self._preparing[self._count] = query.statement.name
                pgconn.send_prepare(_name(query), query.statement.body.encode(), _types(query))
                self._end_transaction()
        for query in queries:
            if is_named:
                pgconn.send_query_prepared(_name(query), query.values)
            else:
                pgconn.send_query_params(query.statement.body.encode(), query.values, _types(query))
        return self._end_transaction()

    def _end_transaction(self) -> int:
        self._pgconn.pipeline_sync()
        self._count += 1
        return self._count - 1

    def finish(self, timeout: float) -> list[PGresult]:
        """For each transaction: its first error, or else its last statement's result."""
        self._heard_at = monotonic()
        self._wait_on_loop(timeout) if in_greenlet() else self._wait_in_thread(timeout)
        if self._error:
            raise self._error
        self._pgconn.exit_pipeline_mode()
        self._note_failed_preparations()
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

        def write() -> None:
            with suppress(psycopg.Error):  # The read meets it too.
                if not self._pgconn.flush():
                    loop.remove_writer(socket)
            self._read()

        def check_silence() -> None:
            if (left := self._heard_at + timeout - monotonic()) > 0:
                self._timer = loop.call_later(left, check_silence)
            else:
                self._time_out(timeout)

        is_writing = self._pgconn.flush()
        self._timer = loop.call_later(timeout, check_silence)
        loop.add_reader(socket, self._read)
        if is_writing:
            loop.add_writer(socket, write)
        try:
            self._read()  # To send, libpq may have had to read.
            self._over.wait()
        finally:
            self._timer.cancel()
            with suppress(OSError):  # libpq closes the socket of a connection that has broken.
                loop.remove_reader(socket)
            with suppress(OSError):
                is_writing and loop.remove_writer(socket)

    def _read(self) -> None:
        pgconn, self._heard_at = self._pgconn, monotonic()
        try:
            pgconn.consume_input()
            while len(self._results) < self._count and not pgconn.is_busy():
                self._take(pgconn.get_result())
        except psycopg.Error as error:
            self._error = error
        if self._error or len(self._results) == self._count:
            self._over.set()

    def _take(self, result: PGresult | None) -> None:
        if result is None:
            if self._pgconn.status == ConnStatus.BAD:
                raise psycopg.OperationalError(self._pgconn.get_error_message())
        elif result.status == ExecStatus.PIPELINE_SYNC:
            assert self._last is not None
            self._results.append(self._last)
            self._last = None
        elif self._last is None or self._last.status != ExecStatus.FATAL_ERROR:
            self._last = result

    def _time_out(self, timeout: float) -> None:
        if not self._over.is_set:
            self._error = psycopg.OperationalError(f"The server was silent for {timeout:g} s.")
            self._over.set()

    def _note_failed_preparations(self) -> None:
        """One that fails for a reason of its own leaves its name unknown, as a pooler would."""
        for number, name in self._preparing.items():
            if (result := self._results[number]).status == ExecStatus.FATAL_ERROR:
                self._prepared.discard(name)
                self._has_failed_preparation = True
                prepared.note_if_pooled(self._side, _state_of(result))

    def rows_of(self, result: PGresult) -> Rows | None:
        if result.status == ExecStatus.FATAL_ERROR:
            if not self._has_failed_preparation:
                prepared.note_if_pooled(self._side, _state_of(result))
            return None
        if not (result.nfields and result.ntuples):
            return [], result.command_tuples or 0
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple), result.ntuples


def _name(query: Query) -> bytes:
    return b"%b_in_pipeline" % query.statement.name.encode()


def _types(query: Query) -> list[int]:
    given = map(query.params.get, query.statement.parameters)
    return [_TEXT if isinstance(value, str) else _UNKNOWN for value in given]


def _state_of(result: PGresult) -> str:
    return (result.error_field(DiagnosticField.SQLSTATE) or b"").decode()

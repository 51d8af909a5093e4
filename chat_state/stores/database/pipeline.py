"""Sends the statements of an event loop's greenlets to PostgreSQL together, on that loop.

Each write is its own transaction, so one that is refused disturbs no other. Their commits do not
wait for the disk. One last commit does, and no statement is answered before it. A thread sends its
one statement in the same way, which takes less CPU than Django's cursor.
"""

import asyncio
import math
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from time import monotonic
from typing import Any, TypeVar

import psycopg
from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper
from psycopg.pq import ExecStatus

from chat_state.process.batching import Batcher
from chat_state.process.server_connections import has_unread_data
from chat_state.process.threads import per_process, store_pool
from chat_state.process.waiting import in_greenlet, result_of
from chat_state.stores.database import errors, prepared, statements
from chat_state.stores.database.deadlines import deadline
from chat_state.stores.database.exchange import Exchange, Query, Rows
from chat_state.stores.database.side_connections import side_connections

T = TypeVar("T")

MAX_PIPELINES = 3
"""The most pipelines of one store at a time, one per event loop. Further loops use a thread."""
_MOST_STATEMENTS = 256
# A larger value would hold up the others.
_MOST_CHARACTERS = 256 * 1024
# For a locked row: in a batch's first round trip, and in the second, which follows a refusal.
_LOCK_WAIT, _SECOND_LOCK_WAIT = "20ms", "1ms"


def _fixed(text: str) -> Query:
    return Query(prepared.parse(text), [], {})


@cache
def _set_up(lock_wait: str, *, flushed: bool) -> Query:
    """The query that sets up one transaction. A pooler's other clients never meet its settings."""
    settings = [*prepared.PLANNER_SETTINGS, f"set_config('lock_timeout', '{lock_wait}', true)"]
    settings += [] if flushed else ["set_config('synchronous_commit', 'off', true)"]
    return _fixed(f"SELECT {', '.join(settings)}")


_BEGIN, _COMMIT_AND_BEGIN, _ROLLBACK = map(_fixed, ("BEGIN", "COMMIT AND CHAIN", "ROLLBACK"))
_FLUSH = _fixed(statements.FLUSH)
_FAILURES = {int(ExecStatus.FATAL_ERROR), int(ExecStatus.PIPELINE_ABORTED)}


class Pipeline:
    def __init__(self, alias: str, timeout: float) -> None:
        self._alias, self._timeout = alias, timeout
        self._batcher = Batcher(self._send, _MOST_STATEMENTS)
        self._lost_at = self._flushed_at = -math.inf
        """When unflushed writes were last left behind, and when the last good flush began."""

    def execute(
        self,
        sql: str,
        params: Mapping[str, Any],
        writes: bool,
        own: BaseDatabaseWrapper | None = None,
    ) -> Rows | None:
        """Run a statement. None if it was not run and must be sent alone, as after a locked row.

        ``own`` is the calling thread's connection, if that is to be used.
        """
        statement = prepared.parse(sql)
        values: list[bytes | None] = []
        for name in statement.parameters:
            text = None if (value := params[name]) is None else str(value)
            if text and (len(text) > _MOST_CHARACTERS or "\0" in text):
                return None
            values.append(None if text is None else text.encode())
        query = Query(statement, values, params, writes)
        if in_greenlet():
            return self._batcher.call(query)
        return (self._send_on(own, [query]) if own else self._send_blocking([query]))[0]

    def _send_blocking(self, queries: list[Query]) -> list[Rows | None]:
        with side_connections.reserve(self._alias, self._timeout) as side:
            return self._send_on(side, queries)

    def _send(self, queries: list[Query]) -> list[Rows | None]:
        loop, lent = asyncio.get_running_loop(), per_process(self, "lent", _BatchConnections)
        for abandoned in lent.take_from_closed_loops():
            self._lost_at = monotonic()
            self._off_loop(_close, abandoned)
        if (side := lent.take(loop, self._alias)) is None:
            return self._off_loop(self._send_blocking, queries)
        try:
            answers = self._send_on(side, queries)
            # Before the release, or the next loop would find none idle and open another.
            side_connections.give_back(self._alias, side)
        except Exception:
            self._off_loop(side_connections.close_idle, self._alias)  # They may be broken too.
            raise
        finally:
            lent.release(loop)
        return answers

    def _send_on(self, side: BaseDatabaseWrapper, queries: list[Query]) -> list[Rows | None]:
        try:
            with side.wrap_database_errors:
                if side.connection is None or has_unread_data(side.connection):
                    self._off_loop(_connect, side, self._timeout)
                if len(queries) == 1 and not self._may_have_unflushed():
                    return [self._exchange_one(side, queries[0])]
                answers = self._exchange(side, [queries], _LOCK_WAIT)
                if skipped := [[query] for query in queries[len(answers) :]]:
                    answers += self._exchange(side, skipped, _SECOND_LOCK_WAIT)
                return answers
        except GeneratorExit:
            raise
        except BaseException as error:
            self._off_loop(_close, side)
            if isinstance(error, Error) and (outage := errors.unavailable(error, self._alias)):
                raise outage from error
            raise

    def _exchange_one(self, side: BaseDatabaseWrapper, query: Query) -> Rows | None:
        """Send one query.

        The sync commits it, and gives one more result if that commit is refused.
        """
        exchange = Exchange(side)
        exchange.add(_set_up(_LOCK_WAIT, flushed=True))
        exchange.add(query)
        exchange.sync()
        last = exchange.finish(self._timeout)[-1]
        return None if last.status in _FAILURES else exchange.rows_of(last)

    def _exchange(
        self, side: BaseDatabaseWrapper, chains: list[list[Query]], lock_wait: str
    ) -> list[Rows | None]:
        """Send chains of queries, and return each chain's answers up to its first refusal.

        The server skips the rest of a refused chain. A lone write needs no other commit than its
        own.
        """
        shares_flush = sum(query.writes for chain in chains for query in chain) > 1
        exchange, began_at = Exchange(side), monotonic()
        try:
            numbers = [_add_chain(exchange, each, lock_wait, not shares_flush) for each in chains]
            flushes = shares_flush or self._may_have_unflushed()
            flush = flushes and exchange.add(_FLUSH, may_prepare=False)
            exchange.sync()
            results = exchange.finish(self._timeout)
            if flush and results[flush].status in _FAILURES:
                raise psycopg.errors.error_from_result(results[flush])
        except Exception:
            if shares_flush:
                self._lost_at = monotonic()
            raise
        if flushes:
            self._flushed_at = began_at
        answers: list[Rows | None] = []
        for chain in numbers:
            for statement, commit in chain:
                is_refused = results[commit].status in _FAILURES
                answers.append(None if is_refused else exchange.rows_of(results[statement]))
                if is_refused:
                    break
        return answers

    def _may_have_unflushed(self) -> bool:
        """Whether a lost batch may have left writes that are not on disk yet.

        A caller that finds its write made must still wait for the disk. One flush is not enough,
        since the server may yet be working through that batch.
        """
        return self._flushed_at < self._lost_at + self._timeout

    def _off_loop(self, fn: Callable[..., T], *args: object) -> T:
        return (
            result_of(store_pool(self).submit(partial(fn, *args))) if in_greenlet() else fn(*args)
        )


def _add_chain(
    exchange: Exchange, queries: list[Query], lock_wait: str, flushed: bool
) -> list[tuple[int, int]]:
    """Add queries to the exchange. Returns the result numbers of each one's statement and commit.

    Each write has its own transaction, and reads that follow one another share one. A sync would
    end a transaction too, but costs both sides a system call.
    """
    numbers = []
    exchange.add(_BEGIN)
    for writes, run in groupby(queries, attrgetter("writes")):
        set_up = _set_up(lock_wait, flushed=flushed or not writes)
        for together in ([query] for query in run) if writes else [[*run]]:
            exchange.add(set_up)
            sent, commit = [*map(exchange.add, together)], exchange.add(_COMMIT_AND_BEGIN)
            numbers += [(number, commit) for number in sent]
    exchange.sync()
    exchange.add(_ROLLBACK, may_prepare=False)  # Ends the last transaction: empty, or refused.
    return numbers


class _BatchConnections:
    """The connection of each loop that has a batch under way."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._sides: dict[asyncio.AbstractEventLoop, BaseDatabaseWrapper] = {}

    def take(self, loop: asyncio.AbstractEventLoop, alias: str) -> BaseDatabaseWrapper | None:
        with self._mutex:
            if len(self._sides) < MAX_PIPELINES:
                self._sides[loop] = side_connections.take(alias)
            return self._sides.get(loop)

    def release(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._mutex:
            self._sides.pop(loop, None)

    def take_from_closed_loops(self) -> list[BaseDatabaseWrapper]:
        """Take back the connections of closed loops.

        A loop that is closed without cancelling its tasks never ends its batch.
        """
        with self._mutex:
            return [self._sides.pop(loop) for loop in [*self._sides] if loop.is_closed()]


def _connect(side: BaseDatabaseWrapper, timeout: float) -> None:
    """Connect, and open a cursor so that a backend such as django-tenants' sets up its session."""
    with deadline(side, timeout), side.cursor():
        pass


def _close(side: BaseDatabaseWrapper) -> None:
    with suppress(Error):
        side.close()

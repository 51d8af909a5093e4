"""The connections to one database server that a process's turns share, up to a hard limit."""

import math
import select
import threading
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

from django.db import OperationalError, connections

from chat_state.internals import in_test_run, setting
from chat_state.log import logger
from chat_state.process.heartbeat import heartbeat
from chat_state.process.threads import wait_outside_pool

# With the store's own connections, four processes leave a quarter of PostgreSQL's 100 to requests.
_DEFAULT_LIMIT = 8
# Under the 5 s for which PostgreSQL's DROP DATABASE waits, so a test run can end.
_IDLE_LIFE = 1.0
# A connection idle for less than this is not checked: it is no likelier to have closed than to
# close during the query itself.
_JUST_USED = 0.005
_LONG_WAIT = 3.0
_ADVICE = (
    "Other turns hold all %d connections to the database %r. A turn holds one during a "
    "transaction or an iterator(), and from its first connection.cursor() until it ends. Keep "
    "model calls out of those, call connection.close() after raw SQL, or raise "
    "CHAT_STATE_MAX_CONNECTIONS."
)


class _Idle(NamedTuple):
    driver: Any
    parameters: object
    since: float


def has_unread_data(driver: Any) -> bool:
    """Whether the connection's socket is readable, as it is once the server has closed it.

    This takes no round trip.
    """
    try:
        return bool(select.select([driver], [], [], 0)[0])
    except (TypeError, ValueError):  # It has no socket, or the number is too high for select.
        return False


def idle_life(database: Mapping[str, Any], least: float) -> float:
    """For how long an idle connection of ours is kept. A test run must be able to end."""
    age = database.get("CONN_MAX_AGE", 0)
    return least if in_test_run() else max(least, math.inf if age is None else age)


class ServerConnections:
    """A pool of the driver's connections. Turns that wait for one are served in order."""

    def __init__(self, alias: str) -> None:
        self._alias, self._mutex = alias, threading.RLock()
        self._idle: list[_Idle] = []
        self._lent = 0
        self._waiting: dict[threading.Lock, Set[object]] = {}
        """The ticket of each turn that waits, in their order, with its ``callers``."""
        self._has_warned = self._will_close = False

    def take(
        self, parameters: object, connect: Callable[[], Any], timeout: float, callers: Set[object]
    ) -> Any:
        """Return an idle connection that was made with these parameters, or else a new one.

        ``callers`` are the turns that hold one until the turn that is asking has ended.
        """
        self._reserve(timeout, callers)
        try:
            return self._reusable(parameters) or connect()
        except BaseException:
            self.release()
            raise

    def give_back(self, driver: Any, parameters: object) -> None:
        """Return a clean connection to the pool, for any other turn to use."""
        with self._mutex:
            self._idle.append(_Idle(driver, parameters, monotonic()))
            self.release()
            will_close, self._will_close = self._will_close, True
        if not will_close:
            heartbeat.after(_IDLE_LIFE, self._close_idle)

    def release(self) -> None:
        """Free one connection's share of the limit, as when it has been closed."""
        with self._mutex:
            if self._waiting:
                del self._waiting[ticket := next(iter(self._waiting))]
                ticket.release()
            else:
                self._lent, self._has_warned = self._lent - 1, False

    def _reserve(self, timeout: float, callers: Set[object]) -> None:
        limit = setting("CHAT_STATE_MAX_CONNECTIONS", _DEFAULT_LIMIT)
        with self._mutex:
            if self._lent < limit:
                self._lent += 1
                return
            if callers and len({*callers}.union(*self._waiting.values())) >= limit:
                advice = _ADVICE % (limit, self._alias)
                raise OperationalError(
                    f"{advice} They all wait for turns that they have dispatched."
                )
            (ticket := threading.Lock()).acquire()
            self._waiting[ticket] = callers
        try:
            if wait_outside_pool(ticket, min(_LONG_WAIT, timeout)):
                return
            if not self._has_warned:
                self._has_warned = True
                logger.warning(f"A turn is waiting for a connection. {_ADVICE}", limit, self._alias)
            if not wait_outside_pool(ticket, max(timeout - _LONG_WAIT, 0)):
                advice = _ADVICE % (limit, self._alias)
                raise OperationalError(f"No connection became free in {timeout:g} s. {advice}")
        except BaseException:
            with self._mutex:
                self._waiting.pop(ticket) if ticket in self._waiting else self.release()
            raise

    def _reusable(self, parameters: object) -> Any:
        with self._mutex:
            while self._idle:
                idle = self._idle.pop()
                if idle.parameters == parameters and _is_open(idle):
                    return idle.driver
                _close(idle)
        return None

    def _close_idle(self) -> None:
        life = idle_life(connections.settings.get(self._alias, {}), _IDLE_LIFE)
        with self._mutex:
            while self._idle and self._idle[0].since + life <= monotonic():
                _close(self._idle.pop(0))
            self._will_close = bool(self._idle and life < math.inf)
            if self._will_close:
                heartbeat.after(self._idle[0].since + life - monotonic(), self._close_idle)


def _is_open(idle: _Idle) -> bool:
    return monotonic() - idle.since < _JUST_USED or not has_unread_data(idle.driver)


def _close(idle: _Idle) -> None:
    with suppress(Exception):  # Each driver has its own errors for a connection that is gone.
        idle.driver.close()

"""Our own pool of Redis connections.

redis-py's pool spends as much on bookkeeping as a round trip costs.
"""

from collections import deque
from contextlib import suppress
from time import monotonic
from typing import Any

from redis.exceptions import RedisError

from chat_state.process.threads import ConnectionLimit

MAX_CONNECTIONS = 32
# A connection used this recently is not checked: it is no likelier to close than during a call.
_JUST_USED = 0.001


class Connections:
    """Makes connections as redis-py's pool would, Sentinel's included, but outside that pool."""

    def __init__(self, pool: Any, timeout: float) -> None:
        self._pool, self._timeout = pool, timeout
        self._slots, self._idle = ConnectionLimit(MAX_CONNECTIONS), deque[tuple[Any, float]]()

    def take(self) -> Any:
        """Borrow an open connection. Return it with ``give_back``."""
        self._slots.acquire(self._timeout)
        try:
            return self._connected()
        except BaseException:
            self._slots.release()
            raise

    def _connected(self) -> Any:
        connection, used_at = self._next_idle()
        if connection:
            with suppress(RedisError, OSError):
                # A server that has closed an idle connection has made it readable.
                if monotonic() - used_at < _JUST_USED or not connection.can_read():
                    return connection
            connection.disconnect()
        connection = self._pool.connection_class(**self._pool.connection_kwargs)
        try:
            connection.connect()
        except BaseException:
            connection.disconnect()
            raise
        return connection

    def give_back(self, connection: Any, *, is_sound: bool) -> None:
        """Keep a sound connection.

        A broken one is closed with all idle ones, which may be broken too.
        """
        if is_sound:
            self._idle.append((connection, monotonic()))
        self._slots.release()
        if not is_sound:
            connection.disconnect()
            self.close_idle()

    def close_idle(self) -> None:
        while connection := self._next_idle()[0]:
            connection.disconnect()

    def _next_idle(self) -> tuple[Any, float]:
        try:
            return self._idle.pop()
        except IndexError:
            return None, 0

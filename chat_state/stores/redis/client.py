"""Talks to the primary with django-redis's settings, and never sends anything twice."""

import math
from collections.abc import Iterator
from functools import cache, cached_property, partial
from hashlib import sha1
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import quote

from django.core.exceptions import ImproperlyConfigured
from django_redis import get_redis_connection
from redis.exceptions import NoScriptError, RedisError, ResponseError

from chat_state.exceptions import StoreUnavailable
from chat_state.process.batching import Batcher
from chat_state.process.threads import per_process, store_pool
from chat_state.process.waiting import in_greenlet, result_of
from chat_state.stores.backend import BATCH
from chat_state.stores.redis.checks import configuration_errors, refusal_in
from chat_state.stores.redis.connections import Connections

Argument = str | bytes | float | None
_MOST_COMMANDS = 256


class Script(NamedTuple):
    sha: str
    source: str


@cache
def script(*names: str, after: str = "") -> Script:
    """These files of ``lua/`` as one script. ARGV[1] is the key prefix, and '' stands for None."""
    parts = [(files(__package__) / "lua" / f"{name}.lua").read_text() for name in names]
    source = "".join(["local prefix, call = ARGV[1], redis.call\n", after, *parts])
    return Script(sha1(source.encode(), usedforsecurity=False).hexdigest(), source)


def raw(text: str) -> bytes:
    """A user's key as bytes. Unlike JSON from the codec, it may hold lone surrogates."""
    return text.encode(errors="surrogatepass")


def _packed(command: tuple[Any, ...]) -> bytes:
    """Encode a command as redis-py would, in a quarter of the time. None is the empty string."""
    parts = [
        each if type(each) is bytes else b"" if each is None else str(each).encode()
        for each in command
    ]
    return b"*%d\r\n%b" % (len(parts), b"".join([b"$%d\r\n%b\r\n" % (len(p), p) for p in parts]))


def milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else math.ceil(seconds * 1000)


class Client:
    def __init__(self, cache_alias: str, key_prefix: str, timeout: float) -> None:
        self._alias, self._timeout = cache_alias, timeout
        # Quoted, so that the first colon always ends it.
        self.prefix = f"{quote(raw(key_prefix), safe='')}:"
        self._batcher = Batcher(self._send_in_thread, _MOST_COMMANDS)

    @cached_property
    def _pool(self) -> Any:
        for error in configuration_errors(self._alias):
            if error.id != "chat_state.E005":
                raise ImproperlyConfigured(error.msg)
        pool = get_redis_connection(self._alias, write=True).connection_pool
        sentinels = getattr(getattr(pool, "sentinel_manager", None), "sentinels", [])
        for each in (pool, *(sentinel.connection_pool for sentinel in sentinels)):
            for option in ("socket_timeout", "socket_connect_timeout"):
                each.connection_kwargs[option] = each.connection_kwargs.get(option) or self._timeout
        return pool

    def reconnect(self) -> None:
        self._connections().close_idle()

    def send(self, *command: str | bytes | float) -> Any:
        """Send one command, and return its reply undecoded."""
        try:
            return self._send(command)
        except RedisError as error:
            raise self._unavailable(error) from error

    def run(self, code: Script, *arguments: Argument) -> Any:
        sha, source = code
        rest = (0, self.prefix, *arguments)
        try:
            try:
                return self._send(("EVALSHA", sha, *rest))
            except NoScriptError:
                return self._send(("EVAL", source, *rest))
        except RedisError as error:
            raise self._unavailable(error) from error

    def keys(self, start: str) -> Iterator[list[bytes]]:
        """Pages of our keys that begin with ``start``, without the prefix.

        Redis may repeat a key.
        """
        cursor = None
        while cursor != b"0":
            pattern = f"{self.prefix}{start}*"
            cursor, page = self.send("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 10 * BATCH)
            yield [key[len(self.prefix) :] for key in page]

    def scan(self, command: str, key: str) -> Iterator[list[bytes]]:
        """Pages of one set or hash of ours. Redis may repeat a member."""
        cursor = None
        while cursor != b"0":
            cursor, page = self.send(command, self.prefix + key, cursor or 0, "COUNT", BATCH)
            yield page

    def listed(self, command: str, key: str) -> Iterator[tuple[bytes, bytes]]:
        """The pairs of one hash or sorted set of ours. Redis may repeat one."""
        for page in self.scan(command, key):
            yield from zip(page[::2], page[1::2], strict=True)

    def now(self) -> float:
        seconds, microseconds = self.send("TIME")
        return int(seconds) + int(microseconds) / 1e6

    def _send(self, command: tuple[Any, ...]) -> Any:
        if in_greenlet():
            return self._batcher.call(_packed(command))
        [reply] = self._send_all([_packed(command)])
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _send_in_thread(self, commands: list[bytes]) -> list[Any]:
        return result_of(store_pool(self).submit(partial(self._send_all, commands)))

    def _send_all(self, commands: list[bytes]) -> list[Any]:
        """Send commands and return each reply or error.

        Avoids ``execute_command``, which may resend.
        """
        connections = self._connections()
        connection = connections.take()
        # A late reply would go to the next caller, and after a failover the server may be a
        # replica. Only some of redis-py's connections close themselves for these.
        is_sound = False
        try:
            connection.send_packed_command([b"".join(commands)])
            replies = [_reply_on(connection) for _ in commands]
            is_sound = not any(map(_is_refusal, replies))
            return replies
        finally:
            connections.give_back(connection, is_sound=is_sound)

    def _connections(self) -> Connections:
        return per_process(self, "connections", lambda: Connections(self._pool, self._timeout))

    def _unavailable(self, error: RedisError) -> StoreUnavailable:
        problem = refusal_in(error) or "is unavailable"
        return StoreUnavailable(f"Redis (cache alias {self._alias!r}) {problem}: {error}")


def _reply_on(connection: Any) -> Any:
    try:
        return connection.read_response(disable_decoding=True)
    except ResponseError as refusal:
        return refusal


def _is_refusal(reply: object) -> bool:
    return isinstance(reply, ResponseError) and not isinstance(reply, NoScriptError)

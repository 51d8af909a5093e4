from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from django.core.checks import CheckMessage

from chat_state.exceptions import StoreUnavailable
from chat_state.stores.arguments import Duration, check_key, optional_seconds, options_of, seconds
from chat_state.stores.base import StateStore
from chat_state.stores.chat.upkeep import Rewrite
from chat_state.stores.codec import decode, encode
from chat_state.stores.listing import Keyspace, Listed
from chat_state.stores.outages import TIMEOUT
from chat_state.stores.redis import checks
from chat_state.stores.redis.backend import RedisBackend
from chat_state.stores.redis.client import Client, milliseconds, raw, script
from chat_state.stores.redis.listing import list_keys
from chat_state.stores.redis.old_formats import OldKeys
from chat_state.stores.redis.rewriting import rewrite_values
from chat_state.stores.redis.sequences import Sequences
from chat_state.stores.storage import Storage

T = TypeVar("T")


class RedisStore(StateStore):
    """A store in Redis, on its own django-redis cache alias. Needs Redis 6.2+, and no cluster."""

    def __init__(
        self,
        *,
        cache_alias: str = "chat_state",
        key_prefix: str = "chat_state",
        timeout: Duration = TIMEOUT,
    ) -> None:
        super().__init__(key_prefix=key_prefix)
        self.cache_alias = cache_alias
        with options_of("RedisStore"):
            self._client = client = Client(cache_alias, key_prefix, seconds(timeout, "timeout"))
        backend = RedisBackend(client)
        old_keys = OldKeys(client, backend, key_prefix)
        self._storage = Storage(key_prefix, backend, Sequences(client), old_keys.move)

    @property
    def storage(self) -> Storage:
        return self._storage

    def subscribe(self, thread_id: str) -> None:
        self._client.send("SET", self._key("subscription", thread_id), 1)

    def unsubscribe(self, thread_id: str) -> None:
        self._client.send("DEL", self._key("subscription", thread_id))

    def is_subscribed(self, thread_id: str) -> bool:
        return bool(self._client.send("EXISTS", self._key("subscription", thread_id)))

    def acquire_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        return self._set(self._key("lock", key), _owner(owner), seconds(ttl), "NX")

    def release_lock(self, key: str, *, owner: str) -> bool:
        lock = raw(f"lock:{check_key(key)}")
        return bool(self._client.run(script("lock"), lock, _owner(owner), None))

    def force_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        return self._set(self._key("lock", key), _owner(owner), seconds(ttl))

    def extend_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        lock, lifetime = raw(f"lock:{check_key(key)}"), milliseconds(seconds(ttl))
        return bool(self._client.run(script("lock"), lock, _owner(owner), lifetime))

    def get(self, key: str, default: Any = None) -> Any:
        text = self._client.send("GET", self._key("value", key))
        return default if text is None else decode(text)

    def set(self, key: str, value: T, ttl: Duration | None = None) -> T:
        self._set(self._key("value", key), encode(value), optional_seconds(ttl))
        return value

    def delete(self, key: str) -> None:
        self._client.send("DEL", self._key("value", key))

    def set_if_absent(self, key: str, value: Any, ttl: Duration | None = None) -> bool:
        return self._set(self._key("value", key), encode(value), optional_seconds(ttl), "NX")

    def consume(self, key: str, default: Any = None) -> Any:
        text = self._client.send("GETDEL", self._key("value", key))
        return default if text is None else decode(text)

    def sweep(self, kind: str, batch_size: int, dry_run: bool) -> Iterator[int]:
        """Sweep one kind. Redis expires lists by itself, as it does locks and values."""
        return iter(()) if kind == "lists" else super().sweep(kind, batch_size, dry_run)

    def rewrite_values(self, change: Rewrite) -> Iterator[int]:
        return rewrite_values(self._client, change)

    def list_keys(
        self, keyspace: Keyspace, is_wanted: Callable[..., bool]
    ) -> Iterator[Listed | None]:
        """List the store's own locks, values or subscriptions, for the admin."""
        return list_keys(self._client, self.key_prefix, keyspace, is_wanted)

    def now(self) -> float:
        return self._client.now()

    def check(self, *, deploy: bool) -> list[CheckMessage]:
        errors = checks.configuration_errors(self.cache_alias)
        if not deploy:
            return errors or checks.prefix_problems(self.cache_alias, self.key_prefix)
        if errors:
            return []
        found, commands = [], (part for command in checks.COMMANDS.items() for part in command)
        try:
            refused = self._client.run(script("refused_commands"), *commands).decode()
            found += checks.acl_errors(self.cache_alias, refused)
            found += checks.server_problems(self.cache_alias, self._client.send("INFO").decode())
        except StoreUnavailable as error:
            return found or [checks.failed_check(self.cache_alias, str(error))]
        return found

    def _key(self, keyspace: str, key: str) -> bytes:
        return raw(f"{self._client.prefix}{keyspace}:{check_key(key)}")

    def _set(self, key: bytes, value: str | bytes, ttl: float | None, *options: str) -> bool:
        expiry = ("PX", lifetime) if (lifetime := milliseconds(ttl)) else ()
        return self._client.send("SET", key, value, *expiry, *options) is not None


def _owner(owner: str) -> bytes:
    return raw(check_key(owner, "owner"))

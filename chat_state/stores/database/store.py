from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import InvalidValue
from chat_state.process.connection_lookup import connection_in_use
from chat_state.process.transactions import callers_connections, in_test_case
from chat_state.stores.arguments import Duration, check_key, optional_seconds, options_of, seconds
from chat_state.stores.base import StateStore
from chat_state.stores.chat.upkeep import Rewrite
from chat_state.stores.codec import decode, encode
from chat_state.stores.database import keyed, postgres
from chat_state.stores.database.backend import SqlBackend
from chat_state.stores.database.clock import NOW_SQL
from chat_state.stores.database.database import Database
from chat_state.stores.database.rewriting import Rewriter
from chat_state.stores.database.sequences import Sequences
from chat_state.stores.database.sweep import Sweeper
from chat_state.stores.listing import Listed
from chat_state.stores.outages import TIMEOUT
from chat_state.stores.storage import Storage

T = TypeVar("T")

_TENANT_APP = (
    "chat_state is among django-tenants' tenant apps, but its own connections work in the public "
    "schema, where all tenants would share data. List it in SHARED_APPS only, and put the tenant "
    "into your keys."
)


def _is_tenant_app() -> bool:
    types = getattr(settings, "TENANT_TYPES", {})
    public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
    apps = [app for name, kind in types.items() if name != public for app in kind["APPS"]]
    apps += getattr(settings, "TENANT_APPS", ())
    return any(app.partition(".")[0] == "chat_state" for app in apps)


class _Tables(NamedTuple):
    subscriptions: keyed.Subscriptions
    locks: keyed.Locks
    values: keyed.Values
    storage: Storage

    @classmethod
    def for_alias(cls, alias: str, database: Database, prefix: str) -> "_Tables":
        fast, args = connection_in_use(alias).vendor == "postgresql", (database, prefix)
        return cls(
            keyed.Subscriptions(*args),
            (postgres.Locks if fast else keyed.Locks)(*args),
            (postgres.Values if fast else keyed.Values)(*args),
            Storage(prefix, SqlBackend(*args), (postgres.Sequences if fast else Sequences)(*args)),
        )


class DatabaseStore(StateStore):
    """A store in the project's own database. Without ``using``, the routers choose which.

    ``prepare=False`` leaves nothing in a PostgreSQL session, for a proxy that would pin it.
    """

    def __init__(
        self,
        *,
        using: str | None = None,
        key_prefix: str = "chat_state",
        timeout: Duration = TIMEOUT,
        prepare: bool = True,
    ) -> None:
        super().__init__(key_prefix=key_prefix)
        if using is not None and using not in settings.DATABASES:
            raise ImproperlyConfigured(f"DatabaseStore(using={using!r}): not in DATABASES.")
        with options_of("DatabaseStore"):
            if not isinstance(prepare, bool):
                raise InvalidValue(f"prepare must be True or False, not {prepare!r}.")
            self._database = Database(using, seconds(timeout, "timeout"), prepare)
        self._by_alias: dict[str, _Tables] = {}

    @property
    def using(self) -> str:
        """The alias of the store's database."""
        return self._database.alias

    @property
    def _tables(self) -> _Tables:
        if (alias := self._database.alias) not in self._by_alias:
            if _is_tenant_app():
                raise ImproperlyConfigured(_TENANT_APP)
            database = Database(alias, self._database.timeout, self._database.prepare)
            database.load_pipeline()
            # Threads that begin together must share one, or each would have its own connections.
            self._by_alias.setdefault(alias, _Tables.for_alias(alias, database, self.key_prefix))
        return self._by_alias[alias]

    @property
    def storage(self) -> Storage:
        return self._tables.storage

    def subscribe(self, thread_id: str) -> None:
        self._tables.subscriptions.add(check_key(thread_id))

    def unsubscribe(self, thread_id: str) -> None:
        self._tables.subscriptions.remove(check_key(thread_id))

    def is_subscribed(self, thread_id: str) -> bool:
        return self._tables.subscriptions.contains(check_key(thread_id))

    def acquire_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        return self._tables.locks.acquire(check_key(key), check_key(owner, "owner"), seconds(ttl))

    def release_lock(self, key: str, *, owner: str) -> bool:
        return self._tables.locks.release(check_key(key), check_key(owner, "owner"))

    def release_listed_lock(self, lock: Listed) -> bool:
        """Release a lock that the admin has listed, unless it has been taken again since."""
        return self._tables.locks.release_hold(lock.key, lock.owner, lock.acquired_at or 0)

    def force_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        self._tables.locks.force(check_key(key), check_key(owner, "owner"), seconds(ttl))
        return True

    def extend_lock(self, key: str, *, owner: str, ttl: Duration) -> bool:
        return self._tables.locks.extend(check_key(key), check_key(owner, "owner"), seconds(ttl))

    def get(self, key: str, default: Any = None) -> Any:
        text = self._tables.values.get(check_key(key))
        return default if text is None else decode(text)

    def set(self, key: str, value: T, ttl: Duration | None = None) -> T:
        self._tables.values.set(check_key(key), encode(value), optional_seconds(ttl))
        return value

    def delete(self, key: str) -> None:
        self._tables.values.remove(check_key(key))

    def set_if_absent(self, key: str, value: Any, ttl: Duration | None = None) -> bool:
        return self._tables.values.add(check_key(key), encode(value), optional_seconds(ttl))

    def consume(self, key: str, default: Any = None) -> Any:
        text = self._tables.values.consume(check_key(key))
        return default if text is None else decode(text)

    def sweep(self, kind: str, batch_size: int, dry_run: bool) -> Iterator[int]:
        if kind not in ("locks", "values", "lists"):
            return super().sweep(kind, batch_size, dry_run)
        return Sweeper(self._database, self.key_prefix).sweep(kind, batch_size, dry_run)

    def rewrite_values(self, change: Rewrite) -> Iterator[int]:
        return Rewriter(self._database, self.key_prefix).rewrite(change)

    def now(self) -> float:
        return self._database.now()

    def can_renew(self) -> bool:
        return not any(
            each.alias == self.using for each in filter(in_test_case, callers_connections())
        )

    def check(self, *, deploy: bool) -> list[checks.CheckMessage]:
        vendor = connection_in_use(self.using).vendor
        problems = {
            "E002": vendor not in NOW_SQL
            and f"DatabaseStore runs on PostgreSQL, MariaDB, MySQL and SQLite, not on {vendor}.",
            "E007": _is_tenant_app() and _TENANT_APP,
        }
        found = [
            checks.Error(text, id=f"chat_state.{id_}") for id_, text in problems.items() if text
        ]
        return [] if deploy else [*found]

"""Direct access to the throwaway servers: to fill, measure and empty them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any
from unittest import mock

from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import connections
from django.db.backends.utils import CursorWrapper
from redis import Connection, Redis

from chat_state.runtime import registry
from chat_state.stores import DatabaseStore, RedisStore, StateStore
from chat_state.stores.backend import BATCH, Write
from chat_state.stores.database.pipeline import Pipeline
from chat_state.stores.ids import nonce
from chat_state.stores.records import Scope
from tests.support import backends

_NUMBERS = {
    "postgresql": "generate_series(1, {count}) AS numbers(n)",
    "mysql": "(SELECT seq AS n FROM seq_1_to_{count}) AS numbers",
    "sqlite": "(WITH RECURSIVE up(n) AS "
    "(SELECT 1 UNION ALL SELECT n + 1 FROM up WHERE n < {count}) SELECT n FROM up)",
}


def redis(database: int = 0) -> Any:
    return Redis.from_url(f"{backends.urls['redis'][:-1]}{database}", socket_timeout=600)


def postgres_url() -> str:
    server = backends.urls["postgres"].rpartition("/")[0]
    return f"{server}/{connections['postgres'].settings_dict['NAME']}"


def sql(alias: str, statement: str) -> Any:
    with connections[alias].cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


def reset() -> None:
    registry.channels.clear()
    redis().flushall()
    redis().config_set("appendfsync", "everysec")
    sql("postgres", f"TRUNCATE {', '.join(our_tables())}")


def our_tables() -> set[str]:
    return {model._meta.db_table for model in apps.get_app_config("chat_state").get_models()}


def empty_store(backend: str, number: int) -> StateStore:
    """A store on a new database of PostgreSQL, or on Redis's database with this number."""
    alias = f"database{number}"
    if backend == "redis":
        settings.CACHES[alias] = backends.redis_cache(f"{backends.urls['redis'][:-1]}{number}")
        return RedisStore(cache_alias=alias)
    sql("postgres", f"CREATE DATABASE {alias}")
    own = {"NAME": alias, "CONN_MAX_AGE": None}  # Or a worker would connect for each turn.
    connections.settings[alias] = connections.settings["postgres"] | own
    call_command("migrate", "chat_state", database=alias, verbosity=0)
    return DatabaseStore(using=alias)


@contextmanager
def counted(store: StateStore) -> Iterator[list[object]]:
    """The statements or commands that any thread of this process sends meanwhile."""
    sent: list[object] = []

    def noting(send: Callable[..., Any]) -> Callable[..., Any]:
        def note_and_send(*arguments: Any, **options: Any) -> Any:
            sent.append(arguments)
            return send(*arguments, **options)

        return note_and_send

    on_postgres = (CursorWrapper, "execute"), (Pipeline, "execute")
    on_redis = ((Connection, "send_packed_command"),)
    with ExitStack() as stack:
        for owner, name in on_postgres if isinstance(store, DatabaseStore) else on_redis:
            stack.enter_context(mock.patch.object(owner, name, noting(getattr(owner, name))))
        yield sent


def copy(alias: str, table: str, count: int, **changed: object) -> None:
    """Copy a PostgreSQL table's rows, with some columns as in ``fill``."""
    fields = apps.get_model("chat_state", table)._meta.fields
    columns = {f.column: changed.get(f.column, f'"{f.column}"') for f in fields if not f.generated}
    fill(alias, table, count, f"chat_state_{table}, ", **columns)


def fill(alias: str, table: str, count: int, source: str = "", /, **columns: object) -> None:
    """Insert rows whose columns are SQL expressions of their number, ``n``."""
    quote = connections[alias].ops.quote_name
    numbers = _NUMBERS[connections[alias].vendor].format(count=count)
    sql(
        alias,
        f"INSERT INTO chat_state_{table} ({', '.join(map(quote, columns))}) "
        f"SELECT {', '.join(map(str, columns.values()))} FROM {source}{numbers}",
    )


def fill_entries(alias: str, prefix: str, scope: Scope, count: int, **columns: object) -> None:
    """By default, those of the user "u" in the conversation "c"."""
    texts = {"prefix": prefix, "scope": scope.id, "channel": scope.channel, "role": "user"}
    texts |= {"user_id": "u", "user_ref": scope.user_ref("u"), "platform": "web"}
    texts |= {"conversation": "c", "conversation_ref": scope.conversation("c").id}
    texts["text"] = "a line of ordinary length, " * 6
    defaults = {name: f"'{value}'" for name, value in texts.items()}
    unique = (
        f"'{nonce()}' || n" if connections[alias].vendor == "sqlite" else f"concat('{nonce()}', n)"
    )
    fill(
        alias,
        "transcriptentry",
        count,
        **defaults | {"position": "-n", "entry_id": unique} | columns,
    )


def put_many(store: StateStore, writes: Iterator[Write]) -> None:
    """Fill a store that has no SQL."""
    while batch := [*islice(writes, BATCH)]:
        store.storage.backend.apply(*batch)

"""Finds or starts the servers, and sets Django up on them."""

import gc
import json
import os
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import django
from django.db import connections
from django.test.utils import setup_databases, teardown_databases
from django.utils.module_loading import import_string

from chat_state.stores import StateStore
from example_project.environment import database_from_url
from tests.support.servers import MariaDB, Postgres, Redis, Server

SERVERS: dict[str, type[Postgres | MariaDB | Redis]] = {
    "postgres": Postgres,
    "mariadb": MariaDB,
    "redis": Redis,
}
DATABASES = ["sqlite", "postgres", "mariadb"]
DURABLE = [*DATABASES, "redis"]
SHARED = [*DURABLE, "eleven"]
ALL = [*SHARED, "memory"]

urls: dict[str, str] = {}
skipped: dict[str, str] = {}
started: dict[str, Server] = {}


def redis_cache(url: str) -> dict[str, Any]:
    return {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url}


def set_up(stack: ExitStack, names: list[str] | None = None) -> None:
    """For a program that is no test: throwaway servers, with their databases."""
    configure(stack, names, throwaway=True)
    create_databases(stack)


def configure(stack: ExitStack, names: list[str] | None = None, *, throwaway: bool = False) -> None:
    """SQLite is Django's "default" alias. The other databases have their names as aliases."""
    for name in SERVERS if names is None else SERVERS.keys() & names:
        server: type[Server] = SERVERS[name]
        given = None if throwaway else os.environ.get(f"TEST_{name.upper()}_URL")
        if given and find_spec(server.driver):
            urls[name] = given
        elif reason := server.missing():
            skipped[name] = reason
        else:
            started[name] = own = stack.enter_context(SERVERS[name]())
            urls[name] = own.url

    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="chat-state-"))
    databases = {name: database_from_url(urls[name]) for name in urls.keys() & DATABASES}
    databases["default"] = database_from_url(f"sqlite:///{folder}/unused")
    databases["default"]["TEST"] = {"NAME": f"{folder}/db.sqlite3"}
    caches = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
    if "redis" in urls:
        caches["chat_state"] = redis_cache(urls["redis"])
    os.environ["TEST_SETTINGS"] = json.dumps({"DATABASES": databases, "CACHES": caches})
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()


def create_databases(stack: ExitStack) -> None:
    created = setup_databases(0, interactive=False, serialized_aliases=set())
    stack.callback(teardown_databases, created, 0)
    stack.callback(connections.close_all)
    stack.callback(gc.collect)  # A thread that has ended leaves its connection to the collector.


def alias_of(backend: str) -> str:
    return "default" if backend == "sqlite" else backend


def store_setting(backend: str, key_prefix: str) -> dict[str, Any]:
    if backend == "redis":
        return {"BACKEND": "chat_state.stores.RedisStore", "OPTIONS": {"key_prefix": key_prefix}}
    options = {"key_prefix": key_prefix, "using": alias_of(backend)}
    return {"BACKEND": "chat_state.stores.DatabaseStore", "OPTIONS": options}


def make_store(backend: str, key_prefix: str) -> StateStore:
    setting = store_setting(backend, key_prefix)
    store: StateStore = import_string(setting["BACKEND"])(**setting["OPTIONS"])
    return store


def child_environment(backend: str, key_prefix: str, **settings: Any) -> dict[str, str]:
    """For a process of its own, whose default store and default database are this backend."""
    database = connections[alias_of(backend) if backend in DATABASES else "default"].settings_dict
    store = store_setting("redis" if backend == "redis" else "sqlite", key_prefix)
    inherited = json.loads(os.environ["TEST_SETTINGS"])
    own = {"DATABASES": {"default": database}, "CHAT_STATE": {"default": store}}
    return {**os.environ, "TEST_SETTINGS": json.dumps(inherited | own | settings)}

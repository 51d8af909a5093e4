"""What must be true of the cache alias, and of the server, for state to be safe there."""

from typing import Any
from urllib.parse import parse_qs, urlsplit

from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.utils.module_loading import import_string
from django_redis.client import ShardClient


def configuration_errors(alias: str) -> list[CheckMessage]:
    cache = settings.CACHES.get(alias)
    if cache is None or not hasattr(import_string(str(cache["BACKEND"])), "client"):
        message = f"RedisStore needs CACHES[{alias!r}], with django-redis as its BACKEND."
        return [Error(message, id="chat_state.E003")]
    options: Any = cache.get("OPTIONS", {})
    client = options.get("CLIENT_CLASS")
    if client and issubclass(import_string(client), ShardClient):
        message = f"CACHES[{alias!r}] is sharded, and RedisStore's scripts need one server."
        return [Error(message, hint="Use DefaultClient.", id="chat_state.E004")]
    return [
        Error(
            f"CACHES[{alias!r}] shares a Redis database with CACHES[{other!r}], "
            "whose clear() would wipe all chat state.",
            hint="Give RedisStore a database number, or a server, of its own.",
            id="chat_state.E005",
        )
        for other, its in settings.CACHES.items()
        if other != alias and _databases(its) & _databases(cache)
    ]


def prefix_problems(alias: str, key_prefix: str) -> list[CheckMessage]:
    """The cache's ``KEY_PREFIX`` looks as if it kept two sites apart, but our keys lack it."""
    theirs = str(settings.CACHES[alias].get("KEY_PREFIX", ""))
    is_default = key_prefix == "chat_state"
    if not theirs or theirs == key_prefix or (theirs in key_prefix and not is_default):
        return []
    message = (
        f"RedisStore does not use the KEY_PREFIX of CACHES[{alias!r}], "
        "so two sites that differ only in that share their chat state."
    )
    hint = (
        f"Give a new site's store a key_prefix with {theirs!r} in it. Where data is stored "
        "already, keep its key_prefix, and remove KEY_PREFIX from this cache."
    )
    if is_default:
        return [Error(message, hint, id="chat_state.E008")]
    return [Warning(message, hint, id="chat_state.W005")]


def _databases(cache: dict[str, Any]) -> set[tuple[str, int]]:
    if "redis" not in cache["BACKEND"].lower():
        return set()
    location, options = cache.get("LOCATION", ""), cache.get("OPTIONS", {})
    urls = location.replace(";", ",").split(",") if isinstance(location, str) else location
    default = options.get("db") or options.get("CONNECTION_POOL_KWARGS", {}).get("db") or 0
    return {_database(url, default) for url in urls}


def _database(location: str, default: int) -> tuple[str, int]:
    url = urlsplit(location.strip())
    [in_query] = parse_qs(url.query).get("db", [""])[:1]
    if url.scheme == "unix":
        return url.path, int(in_query or default)
    host = "localhost" if url.hostname in (None, "127.0.0.1", "::1") else url.hostname
    return f"{host}:{url.port or 6379}", int(in_query or url.path.strip("/") or default)


def server_warnings(alias: str, info: str) -> list[CheckMessage]:
    """From ``INFO``, which hosted servers allow even where they forbid ``CONFIG``."""
    facts = dict(line.partition(":")[::2] for line in info.splitlines())
    warnings: list[CheckMessage] = []
    if (policy := facts.get("maxmemory_policy")) != "noeviction":
        message = f"Redis behind CACHES[{alias!r}] evicts by {policy}, and may drop live locks."
        warnings.append(Warning(message, "Set maxmemory-policy noeviction.", id="chat_state.W002"))
    if facts.get("aof_enabled") != "1":
        message = f"Redis behind CACHES[{alias!r}] has no append-only file: a crash loses messages."
        hint = "Turn persistence on: appendonly yes, and appendfsync always."
        warnings.append(Warning(message, hint, id="chat_state.W003"))
    return warnings

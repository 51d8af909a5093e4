"""What must be true of the cache alias, and of the server, for state to be safe there."""

import re
from typing import Any
from urllib.parse import parse_qs, urlsplit

from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.utils.module_loading import import_string
from django_redis.client import ShardClient
from redis.exceptions import AskError, ClusterError, NoPermissionError, RedisError, ResponseError

# The commands we use, by a number of arguments they take, so ``refused_commands.lua`` can try them.
_COMMANDS = [
    "TIME",
    "DEL EXISTS GET GETDEL HGETALL LLEN LPOP PERSIST PTTL SCAN STRLEN TYPE ZCARD",
    "HDEL HGET HMGET HSCAN PEXPIRE PEXPIREAT LPUSH RPUSH SADD SET SREM SSCAN ZREM ZSCAN ZSCORE",
    "HSET LRANGE LSET LTRIM ZADD ZCOUNT ZRANGE ZRANGEBYSCORE",
]
COMMANDS = {name: count for count, names in enumerate(_COMMANDS) for name in names.split()}
_CLUSTER = "is a cluster, where RedisStore's scripts cannot run. Use one primary, or Sentinel"
_CLUSTER_SAYS = re.compile("^(CLUSTERDOWN|CROSSSLOT|MOVED|ASK) |non local key|cluster node")
_ACL = (
    "refuses its user a command or a key. Allow the keys under the store's key_prefix, "
    "and +@read +@write +@connection +@scripting +time +info"
)


def refusal_in(error: RedisError) -> str | None:
    """What is wrong with the server's set-up, if that is why it has sent this error."""
    said = str(error)
    if isinstance(error, AskError | ClusterError) or _CLUSTER_SAYS.search(said):
        return _CLUSTER
    is_in_script = isinstance(error, ResponseError) and re.search("ACL|user executing", said)
    return _ACL if is_in_script or isinstance(error, NoPermissionError) else None


def failed_check(alias: str, problem: str) -> CheckMessage:
    """The check message for the text of a ``StoreUnavailable``."""
    for text, id_ in ((_CLUSTER, "E010"), (_ACL, "E011")):
        if text in problem:
            return Error(problem, id=f"chat_state.{id_}")
    return Warning(f"CACHES[{alias!r}] was not checked in full. {problem}", id="chat_state.W004")


def acl_errors(alias: str, refused: str) -> list[CheckMessage]:
    problem = f"Redis (cache alias {alias!r}) {_ACL}: it refused {refused}."
    return [failed_check(alias, problem)] if refused else []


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
    """Report a cache ``KEY_PREFIX`` that seems to keep two sites apart, but that our keys lack."""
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


def server_problems(alias: str, info: str) -> list[CheckMessage]:
    """Find unsafe settings in ``INFO``, which hosts allow even where they forbid ``CONFIG``."""
    facts = dict(line.partition(":")[::2] for line in info.splitlines())
    if facts.get("cluster_enabled") == "1":
        return [failed_check(alias, f"Redis (cache alias {alias!r}) {_CLUSTER}.")]
    warnings: list[CheckMessage] = []
    if (policy := facts.get("maxmemory_policy")) != "noeviction":
        message = f"Redis behind CACHES[{alias!r}] evicts by {policy}, and may drop live locks."
        warnings.append(Warning(message, "Set maxmemory-policy noeviction.", id="chat_state.W002"))
    if facts.get("aof_enabled") != "1":
        message = f"Redis behind CACHES[{alias!r}] has no append-only file: a crash loses messages."
        hint = "Turn persistence on: appendonly yes, and appendfsync always."
        warnings.append(Warning(message, hint, id="chat_state.W003"))
    return warnings

"""The bare driver: one prepared statement, command or script for each operation, and no checks."""

import json
from typing import Any

import psycopg

from benchmarks import servers
from chat_state.stores.arguments import MAX_COUNT
from chat_state.stores.database import statements

_GET = f"SELECT value FROM chat_state_cacheentry WHERE id = %(id)s AND {statements.LIVE}"
_RELEASE = "DELETE FROM chat_state_lock WHERE id = %(id)s AND owner_ref = %(owner_ref)s"


class PostgresFloor:
    """Statements on our tables, so the gap is Django's, planning's and our own Python's."""

    def __init__(self) -> None:
        self._cursor = psycopg.connect(servers.postgres_url(), autocommit=True).cursor()

    def _run(self, sql: str, key: str, **params: Any) -> Any:
        params |= {"id": key, "key": key, "prefix": "floor", "kind": "list"}
        return self._cursor.execute(sql, params, prepare=True)

    def get(self, key: str) -> Any:
        row = self._run(_GET, key).fetchone()
        return row and json.loads(row[0])

    def set(self, key: str, value: Any, ttl: float) -> None:
        self._run(statements.SET, key, value=json.dumps(value), ttl=ttl)

    def set_if_absent(self, key: str, value: Any, ttl: float) -> Any:
        return self._run(statements.SET_IF_ABSENT, key, value=json.dumps(value), ttl=ttl).rowcount

    def is_subscribed(self, key: str) -> Any:
        return self._run("SELECT 1 FROM chat_state_subscription WHERE id = %(id)s", key).fetchone()

    def acquire_lock(self, key: str, *, owner: str, ttl: float) -> Any:
        return self._run(statements.ACQUIRE, key, owner=owner, owner_ref=owner, ttl=ttl).rowcount

    def release_lock(self, key: str, *, owner: str) -> None:
        self._run(_RELEASE, key, owner_ref=owner)

    def list_append(self, key: str, value: Any, *, max_len: int, ttl: float) -> Any:
        bounds = {"cap": max_len, "limit": MAX_COUNT, "ttl": ttl}
        return self._run(statements.PUSH, key, value=json.dumps(value), **bounds).fetchone()

    def list_range(self, key: str, start: int) -> list[Any]:
        rows = self._run(statements.slice_(True, False), key, start=start, stop=MAX_COUNT)
        return [json.loads(row[0]) for row in rows.fetchall()]


class RedisFloor:
    def __init__(self) -> None:
        self._redis = servers.redis()
        self._release = self._redis.register_script(
            "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end"
        )
        self._append = self._redis.register_script(
            "redis.call('RPUSH', KEYS[1], ARGV[1]) redis.call('LTRIM', KEYS[1], -ARGV[2], -1) "
            "redis.call('EXPIRE', KEYS[1], ARGV[3]) return redis.call('LLEN', KEYS[1])"
        )

    def get(self, key: str) -> Any:
        return json.loads(self._redis.get(f"value {key}") or "null")

    def set(self, key: str, value: Any, ttl: int) -> None:
        self._redis.set(f"value {key}", json.dumps(value), ex=ttl)

    def set_if_absent(self, key: str, value: Any, ttl: int) -> Any:
        return self._redis.set(f"value {key}", json.dumps(value), ex=ttl, nx=True)

    def is_subscribed(self, key: str) -> Any:
        return self._redis.exists(f"subscription {key}")

    def acquire_lock(self, key: str, *, owner: str, ttl: int) -> Any:
        return self._redis.set(f"lock {key}", owner, ex=ttl, nx=True)

    def release_lock(self, key: str, *, owner: str) -> None:
        self._release([f"lock {key}"], [owner])

    def list_append(self, key: str, value: Any, *, max_len: int, ttl: int) -> Any:
        return self._append([f"list {key}"], [json.dumps(value), max_len, ttl])

    def list_range(self, key: str, start: int) -> list[Any]:
        return [json.loads(item) for item in self._redis.lrange(f"list {key}", start, -1)]

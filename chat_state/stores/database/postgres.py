"""PostgreSQL's fast paths, from ``statements``.

What they lack or refuse goes to the ORM classes.
"""

from typing import Any

from chat_state.fields import escape
from chat_state.stores.arguments import MAX_COUNT
from chat_state.stores.database import keyed, sequences
from chat_state.stores.database import statements as sql
from chat_state.stores.database.database import Table
from chat_state.stores.ids import digest
from chat_state.stores.sequences import Bounds, Pushed, SequenceKind


class _Postgres(Table):
    def key_params(self, key: str, *kind: str) -> dict[str, Any]:
        return {"id": self.id_of(*kind, key), "prefix": self.escaped_prefix, "key": escape(key)}


class Locks(_Postgres, keyed.Locks):
    def acquire(self, key: str, owner: str, ttl: float) -> bool:
        holder = {"owner": escape(owner), "owner_ref": digest(owner), "ttl": ttl}
        return self.modify(sql.ACQUIRE, self.key_params(key) | holder)


class Values(_Postgres, keyed.Values):
    def set(self, key: str, value: str, ttl: float | None) -> None:
        self.modify(sql.SET, self.key_params(key) | {"value": value, "ttl": ttl})

    def add(self, key: str, value: str, ttl: float | None) -> bool:
        return self.modify(sql.SET_IF_ABSENT, self.key_params(key) | {"value": value, "ttl": ttl})

    def consume(self, key: str) -> Any:
        return self.scalar(sql.CONSUME, {"id": self.id_of(key)}, writes=True)


class Sequences(_Postgres, sequences.Sequences):
    def push(self, kind: SequenceKind, key: str, value: str, bounds: Bounds) -> Pushed:
        cap, evict, ttl = bounds
        limit = cap if cap and not evict else MAX_COUNT
        params = {"kind": kind, "value": value, "cap": cap, "limit": limit, "ttl": ttl}
        if length := self.scalar(sql.PUSH, self.key_params(key, kind) | params, writes=True):
            return True, length
        return super().push(kind, key, value, bounds)

    def slice(self, key: str, start: int, stop: int) -> str:
        params = {"id": self.id_of("list", key), "start": start, "stop": stop}
        return ",".join([row[0] for row in self.select(sql.slice_(start < 0, stop < 0), params)])

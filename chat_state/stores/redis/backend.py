"""Records as hashes, and indexes as sorted sets. ``read.lua`` and ``write.lua`` do the work."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from operator import itemgetter
from typing import Any

from pydantic_core import from_json, to_json

from chat_state.stores import damage
from chat_state.stores.backend import (
    ID,
    Add,
    Applied,
    Backend,
    Count,
    Delete,
    Found,
    FromNow,
    Get,
    Guard,
    Has,
    Patch,
    Put,
    Query,
    Range,
    Refused,
    Rows,
    Write,
)
from chat_state.stores.kinds import KINDS
from chat_state.stores.redis.client import Client, Script, script
from chat_state.stores.schema import Fields, Index, Kind, Where


class RedisBackend(Backend):
    def __init__(self, client: Client) -> None:
        self._client = client

    def read(self, queries: Iterable[Query], *, to_write: bool = False) -> Rows:
        queries = [*queries]
        asked = to_json([*map(_query, queries)])
        try:
            return self._read(queries, asked, None)
        except damage.ERRORS:
            return self._read(queries, asked, "check each record")

    def write(self, guards: Sequence[Guard], changes: Iterable[Write]) -> Applied | Refused:
        changes = [*changes]
        conditions = [
            {"kind": guard.kind.name, "id": guard.id}
            | ({"where": _where(guard.where)} if type(guard) is Has else {})
            for guard in guards
        ]
        grows = any(type(w) in (Add, Put) and w.kind.content and not w.kind.parent for w in changes)
        reply = self._client.run(
            _script("write"), to_json([conditions, [*map(_write, changes)], grows])
        )
        return Refused(guards[reply]) if isinstance(reply, int) else Applied(from_json(reply))

    def ids(self, kind: Kind[Any]) -> Iterator[list[str]]:
        for names in self._client.keys(f"{kind.name}:"):
            yield [name.decode().partition(":")[2] for name in names]

    def groups(self, index: Index) -> set[str]:
        pages = self._client.scan("SSCAN", f"groups:{index.kind.name}:{index.name}")
        return {group.decode() for page in pages for group in page}

    def reconnect(self) -> None:
        self._client.reconnect()

    def _read(self, queries: Sequence[Query], asked: bytes, careful: str | None) -> Rows:
        reply = self._client.run(_script("read"), asked, careful)
        clock, damaged, *rest = reply.decode(errors="replace" if careful else "strict").split("\0")
        if damaged != "0":
            damage.report("A record in Redis is damaged or missing")
        parts = iter(rest)
        found = [_rows(query, parts) for query in queries]
        if next(parts, None) is not None:
            raise ValueError("A record holds a NUL.")
        return Rows(float(clock), found)


@cache
def _script(name: str) -> Script:
    """One of the two scripts, after a function that builds only the declarations in use."""
    branches = "".join(
        f"  if name == '{k.name}' then return {_lua(_declared(k))} end\n" for k in KINDS
    )
    return script("_records", name, after=f"local function declaration(name)\n{branches}end\n")


def _lua(value: Any) -> str:
    """A value as a Lua literal, which Redis builds faster than it parses JSON."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'[{_lua(key)}] = {_lua(each)}' for key, each in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"{{{', '.join(map(_lua, value))}}}"
    return "cjson.null" if value is None else to_json(value).decode()


def _declared(kind: Kind[Any]) -> dict[str, Any]:
    indexes = {
        name: {"by": index.by, "order": kind.order_of(index)}
        | _without_blanks({"is_numbered": index.is_numbered, "lists_groups": index.lists_groups})
        for name, index in kind.indexes.items()
        if not (name == "expiry" and kind.uses_ttl)
    }
    return {
        "name": kind.name,
        "indexes": indexes,
        "content": dict.fromkeys(kind.content, True),
        "children": [child.name for child in kind.children],
        "expires_if": kind.expires_if,
        "uses_ttl": kind.uses_ttl,
    }


def _value(value: object) -> object:
    return {"from_now": float(value)} if type(value) is FromNow else value


def _where(where: Where) -> Sequence[Any]:
    return where and [(name, test, _value(value)) for name, test, value in where]


@cache
def _content_among(kind: Kind[Any], fields: Fields) -> Fields:
    return tuple(name for name in kind.content if name in fields)


def _query(query: Query) -> dict[str, Any]:
    """A query as ``read.lua`` takes it. What is not set is left out, which saves Lua time."""
    if isinstance(query, Get):
        kind, asked = query.kind, dict[str, Any](ids=query.ids)
    else:
        kind, asked = query.of.kind, {"index": query.of.name, "group": ":".join(query.group)}
    asked["kind"] = kind.name
    if isinstance(query, Count):
        return asked
    if query.fields == ID:
        asked["only_ids"] = True
    elif content := _content_among(kind, query.fields):
        asked["content"] = content
    if query.where:
        asked["where"] = _where(query.where)
    if isinstance(query, Range):
        bounds = {"start": _value(query.start), "stop": _value(query.stop), "after": query.after}
        asked |= _without_blanks(bounds | {"descending": query.descending})
        asked["limit"], asked["is_whole"] = query.limit, not query.may_give_up
    return asked


def _without_blanks(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in fields.items() if v or not (v is None or v is False or v == "")}


def _rows(query: Query, parts: Iterator[str]) -> list[Found]:
    """Take one query's answer from the reply."""
    count = int(next(parts, ""))
    if isinstance(query, Count):
        return [[count]]
    if not count:
        return []
    kind, rows = query.kind if isinstance(query, Get) else query.of.kind, list[Found]()
    content = _content_among(kind, query.fields)
    values_of = itemgetter(*query.fields, "sorted_by", "id")
    for _ in range(count):
        id_, score, record = islice(parts, 3)
        fields = kind.blank | from_json(record)
        fields.update(zip(content, parts, strict=False), id=id_, sorted_by=from_json(score))
        rows.append(values_of(fields))
    return rows


def _write(write: Write) -> dict[str, Any]:
    asked: dict[str, Any] = {"form": type(write).__name__, "kind": write.kind.name}
    if isinstance(write, Add):
        asked["row"] = _without_blanks(write.row)
        if write.cap:
            asked["capped"], asked["cap"] = write.kind.capped_index.name, write.cap
    elif isinstance(write, Put):
        asked["row"], asked["keeps"], asked["adds"] = write.row, write.keeps, write.adds
    else:
        asked["ids"], asked["where"] = write.ids, _where(write.where)
    if isinstance(write, Patch):
        asked["row"], asked["keeps"] = write.row, write.keeps
    if not isinstance(write, Delete) and write.times:
        asked["times"] = write.times
    return asked

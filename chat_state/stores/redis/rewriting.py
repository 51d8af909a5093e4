"""Rewrites stored content a piece at a time, beside live traffic. Only this lists keys."""

from collections.abc import Iterator

from chat_state.stores import damage
from chat_state.stores.codec import decode, dump
from chat_state.stores.ids import state_tag
from chat_state.stores.redis.client import BATCH, Client
from chat_state.stores.storage import Rewrite

# By a hash's kind and field: the content inside its JSON, or none if all of it is content.
_FIELDS: dict[tuple[bytes, bytes], tuple[str, ...]] = {
    (b"state", b"value"): (),
    (b"turn", b"payload"): (),
    (b"turn", b"step"): (),
    (b"turn", b"record"): ("error",),
    (b"action", b"fixed"): ("terms",),
    (b"entries", b""): ("text", "data"),
}


class Rewriter:
    def __init__(self, client: Client, change: Rewrite) -> None:
        self._client, self._change, self._prefix = client, change, client.prefix.encode()

    def rewrite(self) -> Iterator[int]:
        cursor = None
        while cursor != b"0":
            pattern = self._prefix + b"*"
            cursor, keys = self._client.send("SCAN", cursor or 0, "MATCH", pattern, "COUNT", BATCH)
            yield sum(sum(self._key(key.removeprefix(self._prefix))) for key in keys)

    def _key(self, key: bytes) -> Iterator[int]:
        kind, send = key.partition(b":")[0], self._client.send
        if kind == b"value":
            yield self._swap("rewrite", key, None, send("GET", self._prefix + key))
        elif kind in (b"list", b"queue"):
            # From the back, since items only move forward. One may be seen twice, and none missed.
            for index in reversed(range(send("LLEN", self._prefix + key))):
                for item in send("LRANGE", self._prefix + key, index, index):
                    yield self._swap("rewrite", key, index, item)
        elif any(kind == known for known, _ in _FIELDS):
            for field, old in self._client.listed("HSCAN", key.decode()):
                inside = _FIELDS.get((kind, field.partition(b":")[0].lstrip(b"0123456789")))
                if inside is not None:
                    yield self._swap("convert_field", key, field, old, inside)

    def _swap(
        self,
        script: str,
        key: bytes,
        at: bytes | int | None,
        old: bytes | None,
        inside: tuple[str, ...] = (),
    ) -> int:
        with damage.passing_over("A record in Redis"):
            text = (old or b"").decode()
            new = self._changed_inside(text, inside) if inside else self._change(text)
            then = (4, "HSET", key, "tag", state_tag(new)) if key.startswith(b"state:") else ()
            return 0 if new == text else int(self._client.run(script, key, at, old, new, *then))
        return 0

    def _changed_inside(self, text: str, names: tuple[str, ...]) -> str:
        header, brace, rest = text.partition("{")
        fields = decode(brace + rest)
        changed = fields | {name: self._change(fields[name]) for name in names if name in fields}
        return text if changed == fields else header + dump(changed)

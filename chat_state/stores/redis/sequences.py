from chat_state.stores.redis.client import Client, milliseconds, raw, script
from chat_state.stores.sequences import Bounds, Pushed, SequenceKind, SequenceStorage


class Sequences(SequenceStorage):
    def __init__(self, client: Client) -> None:
        self._client, self._prefix = client, client.prefix

    def push(self, kind: SequenceKind, key: str, value: str, bounds: Bounds) -> Pushed:
        cap, evict, ttl = bounds
        length = self._client.run(
            script("push"),
            raw(f"{kind}:{key}"),
            value,
            cap,
            "evict" if evict else "",
            milliseconds(ttl),
        )
        return length > 0, abs(length)

    def slice(self, key: str, start: int, stop: int) -> str:
        # LRANGE includes its end. It has no way to say "nothing", except an end before the start.
        first, last = (start, stop - 1) if stop else (1, 0)
        return str(self._client.run(script("slice"), raw(f"list:{key}"), first, last).decode())

    def trim(self, key: str, length: int) -> None:
        first, last = (-length, -1) if length else (1, 0)
        self._client.send("LTRIM", raw(f"{self._prefix}list:{key}"), first, last)

    def pop(self, key: str) -> str | None:
        value = self._client.send("LPOP", raw(f"{self._prefix}queue:{key}"))
        return value and str(value.decode())

    def put_back(self, key: str, value: str) -> None:
        self._client.send("LPUSH", raw(f"{self._prefix}queue:{key}"), value)

    def depth(self, key: str) -> int:
        return int(self._client.send("LLEN", raw(f"{self._prefix}queue:{key}")))

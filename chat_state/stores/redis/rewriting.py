"""Rewrites a store's own values, lists and queues a piece at a time, beside live traffic."""

from collections.abc import Iterator

from chat_state.stores import damage
from chat_state.stores.chat.upkeep import Rewrite
from chat_state.stores.redis.client import Client, script


def rewrite_values(client: Client, change: Rewrite) -> Iterator[int]:
    def swap(name: bytes, index: int | None, old: bytes | None) -> int:
        with damage.passing_over("A value in Redis"):
            text = (old or b"").decode()
            new = change(text, name.decode(errors="surrogatepass"))
            return 0 if new == text else int(client.run(script("rewrite"), name, index, old, new))
        return 0

    def pieces(name: bytes) -> Iterator[int]:
        key = client.prefix.encode() + name
        if name.startswith(b"value:"):
            yield swap(name, None, client.send("GET", key))
        elif name.startswith((b"list:", b"queue:")):
            # From the back, since items only move forward. One may be seen twice, and none missed.
            for index in reversed(range(client.send("LLEN", key))):
                yield from (
                    swap(name, index, item) for item in client.send("LRANGE", key, index, index)
                )

    return (sum(sum(pieces(name)) for name in names) for names in client.keys(""))

"""Lists a store's own keys, for the admin."""

from collections.abc import Callable, Iterator

from chat_state.stores.listing import Keyspace, Listed
from chat_state.stores.redis.client import Client


def list_keys(
    client: Client, key_prefix: str, keyspace: Keyspace, is_wanted: Callable[[str], bool]
) -> Iterator[Listed | None]:
    """It gives None for every hundred keys or so that it has passed, so that a caller can stop."""
    seen, now = set[bytes](), client.now()
    for names in client.keys(f"{keyspace}:"):
        for name in sorted({*names} - seen):
            key = name.partition(b":")[2].decode(errors="surrogatepass")
            if not is_wanted(key):
                continue
            seen.add(name)
            whole = client.prefix.encode() + name
            owner = client.send("GET", whole) if keyspace == "lock" else b""
            size = client.send("STRLEN", whole) if keyspace == "value" else 0
            if (left := client.send("PTTL", whole)) != -2 and owner is not None:
                until = None if left < 0 else now + left / 1000
                yield Listed(key_prefix, key, until, size, owner.decode(errors="surrogatepass"))
        yield from [None] * 50

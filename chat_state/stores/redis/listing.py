"""Lists a store's own keys, for the admin."""

from collections.abc import Callable, Iterator

from chat_state.stores.listing import Keyspace, Listed
from chat_state.stores.redis.client import Client

# One page of a scan costs about as much as reading this many records.
_COST_OF_A_PAGE = 50
_GONE = -2


def list_keys(
    client: Client, key_prefix: str, keyspace: Keyspace, is_wanted: Callable[..., bool]
) -> Iterator[Listed | None]:
    """List the keys of one keyspace that ``is_wanted`` accepts. It gets a key, and a lock's owner.

    Redis finds these only by walking all its keys. So each None stands for some work that found
    nothing, and a caller can stop after enough of them.
    """
    seen, now = set[bytes](), client.now()
    for names in client.keys(f"{keyspace}:"):
        for name in sorted({*names} - seen):
            whole, key = client.prefix.encode() + name, _text(name.partition(b":")[2])
            owner = client.send("GET", whole) if keyspace == "lock" else b""
            if owner is None or not is_wanted(key, _text(owner)):
                continue
            seen.add(name)
            size = client.send("STRLEN", whole) if keyspace == "value" else 0
            if (left := client.send("PTTL", whole)) != _GONE:
                until = None if left < 0 else now + left / 1000
                yield Listed(key_prefix, key, until, size, _text(owner))
        yield from [None] * _COST_OF_A_PAGE


def _text(stored: bytes) -> str:
    return stored.decode(errors="surrogatepass")

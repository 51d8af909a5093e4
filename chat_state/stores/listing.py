"""What a store that can list its own locks, values and subscriptions says of each."""

from typing import Literal, NamedTuple

Keyspace = Literal["lock", "value", "subscription"]


class Listed(NamedTuple):
    """Never a value's content, which may be a secret."""

    key_prefix: str
    key: str
    expires_at: float | None = None
    size: int = 0
    """Of a value, in bytes."""
    owner: str = ""
    """Of a lock, as is ``acquired_at`` where the store keeps that."""
    acquired_at: float | None = None

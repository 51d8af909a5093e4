"""What a store that can list its own locks, values and subscriptions says of each."""

from typing import Literal, NamedTuple

Keyspace = Literal["lock", "value", "subscription"]


class Listed(NamedTuple):
    """One listed key. It never holds a value's content, which may be a secret."""

    key_prefix: str
    key: str
    expires_at: float | None = None
    size: int = 0
    """A value's size, in bytes."""
    owner: str = ""
    """A lock's owner. ``acquired_at`` is for locks too, where the store keeps it."""
    acquired_at: float | None = None

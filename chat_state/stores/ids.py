"""Digests and owner names."""

import os
import re
import socket
from hashlib import blake2b

_NOTHING_HASHED = blake2b(digest_size=20)


def digest(*parts: str) -> str:
    """40 hex digits. Each part carries its length, so ("a", "b:c") is not ("a:b", "c")."""
    text = "".join([f"{len(part)}:{part}" for part in parts])
    hashed = _NOTHING_HASHED.copy()
    hashed.update(text.encode("utf-8", "surrogatepass"))
    return hashed.hexdigest()


def is_digest(text: str) -> bool:
    """Check an id from outside with this: a digest column cannot be compared with any text."""
    return re.fullmatch("[0-9a-f]{40}", text) is not None


def nonce() -> str:
    return os.urandom(8).hex()


def new_owner() -> str:
    """A name for one hold of a lock or lease, which tells an operator who holds it."""
    return f"{socket.gethostname()}:{os.getpid()}:{nonce()}"

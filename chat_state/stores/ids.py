"""Digests and owner names."""

import os
import re
import socket
from hashlib import blake2b
from itertools import count
from time import time_ns

_NOTHING_HASHED = blake2b(digest_size=20)
_SEEDED = blake2b(os.urandom(32), digest_size=20)
_HOST, _calls = socket.gethostname(), count()


def digest(*parts: str) -> str:
    """40 hex digits. Each part carries its length, so ("a", "b:c") is not ("a:b", "c")."""
    text = "".join([f"{len(part)}:{part}" for part in parts])
    hashed = _NOTHING_HASHED.copy()
    hashed.update(text.encode("utf-8", "surrogatepass"))
    return hashed.hexdigest()


def is_digest(text: str) -> bool:
    """Whether the text is a digest. Check outside ids first: a digest column refuses some text."""
    return re.fullmatch("[0-9a-f]{40}", text) is not None


def is_entry_id(text: str) -> bool:
    """Whether the text can be an entry's id. Old entries have numbers or digests as ids."""
    return re.fullmatch("[0-9a-f]{1,40}", text) is not None


def nonce(length: int = 16) -> str:
    """Unique hex digits. Avoids ``os.urandom``, which would hand the GIL to another thread."""
    hashed = _SEEDED.copy()
    hashed.update(b"%d %d %d" % (os.getpid(), time_ns(), next(_calls)))
    return hashed.hexdigest()[:length]


def new_owner() -> str:
    """A name for one hold of a lock or lease, which tells an operator who holds it."""
    return f"{_HOST}:{os.getpid()}:{nonce()}"

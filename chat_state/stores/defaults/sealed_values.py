"""Lists a custom store's encrypted values, so that a rotation finds them.

The eleven methods can neither list keys nor compare and swap. So while encryption is on, each
write of a value is noted first, and is made under the journal's lock.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from chat_state.stores.backend import BATCH
from chat_state.stores.chat.upkeep import Rewrite
from chat_state.stores.codec import to_stored
from chat_state.stores.defaults.journal import Journal, Transaction
from chat_state.stores.defaults.ranking import NEVER, Pair, Ranking
from chat_state.stores.primitives import Primitives

_NAME = "sealed values"
_MISSING = object()


class SealedValues:
    """A note has the value's expiry, and a sample that is under the same key as the value."""

    def __init__(self, store: Primitives, journal: Journal) -> None:
        self._store, self._journal = store, journal

    @contextmanager
    def setting(self, key: str, ttl: float | None, *, if_absent: bool) -> Iterator[None]:
        with self._journal.transaction() as tx:
            if not (if_absent and self._store.get(key, _MISSING) is not _MISSING):
                _forget(tx, key)
                tx.put(
                    (_NAME, key), [ends := tx.now + ttl if ttl else NEVER, to_stored("-", _NAME)]
                )
                Ranking(tx, _NAME).add([ends, key])
                tx.commit()
            yield

    @contextmanager
    def removing(self, key: str) -> Iterator[None]:
        with self._journal.transaction() as tx:
            yield
            _forget(tx, key)

    def rewrite(self, change: Rewrite) -> Iterator[int]:
        page: list[Pair] = []
        while True:
            with self._journal.transaction() as tx:
                page = [*islice(Ranking(tx, _NAME).pairs(page[-1] if page else None), BATCH)]
            if not page:
                return
            yield sum(self._rewrite(key, change) for _, key in page)

    def sweep(self) -> None:
        """Forget the values that have expired."""
        while True:
            with self._journal.transaction() as tx:
                oldest = islice(Ranking(tx, _NAME).pairs(), BATCH)
                if not (keys := [key for ends, key in oldest if ends <= tx.now]):
                    return
                for key in keys:
                    _forget(tx, key)

    def _rewrite(self, key: str, change: Rewrite) -> bool:
        with self._journal.transaction() as tx:
            ends, sample = tx.get(_NAME, key) or (0, "")
            if ends <= tx.now or change(sample, _NAME) == sample:
                return False
            value: Any = self._store.get(key, _MISSING)
            if value is not _MISSING:
                self._store.set(key, value, None if ends == NEVER else ends - tx.now)
            return value is not _MISSING


def _forget(tx: Transaction, key: str) -> None:
    if note := tx.get(_NAME, key):
        Ranking(tx, _NAME).remove([note[0], key])
        tx.delete(_NAME, key)

"""Lists a custom store's encrypted values, so that a rotation finds them.

The eleven methods can neither list keys nor compare and swap. So while encryption is on, each
write of a value is noted first, and is made under the journal's lock.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from chat_state.stores.backend import BATCH
from chat_state.stores.chat.upkeep import Rewrite
from chat_state.stores.codec import dump, unseal
from chat_state.stores.defaults.journal import Journal, Transaction
from chat_state.stores.defaults.ranking import NEVER, Pair, Ranking
from chat_state.stores.ids import digest
from chat_state.stores.primitives import Primitives

_NAME = "sealed values"
AS_STORED = object()
"""Pass this as the default of a store's ``get`` to read a value without decrypting it."""
Expiries = dict[str, float]
"""By the digest of each encrypted value that a key may have: when that value expires."""


class SealedValues:
    """Notes each encrypted value's expiry.

    During a write, which may fail, the old one is kept too.
    """

    def __init__(self, store: Primitives, journal: Journal) -> None:
        self._store, self._journal = store, journal

    @contextmanager
    def changing(self, key: str, sealed: object = None, ttl: float | None = None) -> Iterator[None]:
        """Keep a key's note current around a write that may set it to ``sealed``, or deletes it."""
        with self._journal.transaction() as tx:
            if sealed is not None:
                self._note(tx, key, {_digest(sealed): tx.now + ttl if ttl else NEVER})
                tx.commit()
            yield
            self._note(tx, key, {})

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

    def _note(self, tx: Transaction, key: str, coming: Expiries) -> None:
        present = _digest(self._store.get(key, AS_STORED))
        noted: Expiries = tx.get(_NAME, key) or {}
        _forget(tx, key)
        if expiries := {each: noted[each] for each in noted.keys() & {present}} | coming:
            tx.put((_NAME, key), expiries)
            Ranking(tx, _NAME).add([max(expiries.values()), key])

    def _rewrite(self, key: str, change: Rewrite) -> bool:
        with self._journal.transaction() as tx:
            sealed = self._store.get(key, AS_STORED)
            ends = (tx.get(_NAME, key) or {}).get(_digest(sealed), 0)
            if ends <= tx.now or change(dump(sealed), f"value:{key}") == dump(sealed):
                return False
            value = unseal(sealed, f"value:{key}")
            self._store.set(key, value, None if ends == NEVER else ends - tx.now)
            return True


def _digest(sealed: object) -> str:
    return "" if sealed is AS_STORED else digest(dump(sealed))


def _forget(tx: Transaction, key: str) -> None:
    if expiries := tx.get(_NAME, key):
        Ranking(tx, _NAME).remove([max(expiries.values()), key])
        tx.delete(_NAME, key)

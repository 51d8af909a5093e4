from collections.abc import Iterator

from chat_state.stores.defaults.index import Index, in_batches
from chat_state.stores.defaults.journal import Journaled, Transaction
from chat_state.stores.storage import Bounds, Pushed, SequenceKind, SequenceStorage

_EXPIRING = ("expiring lists",)


class _Sequence:
    """A head value, and one value for each position from ``start`` to ``stop``."""

    def __init__(self, tx: Transaction, kind: SequenceKind, key: str) -> None:
        self._tx, self._kind, self._key = tx, kind, key
        head: tuple[int, int, float | None] = tx.get(kind, key) or (0, 0, None)
        self.start, self.stop, self.expires_at = head
        self.expired = self.expires_at is not None and self.expires_at <= tx.now

    def __len__(self) -> int:
        return 0 if self.expired else self.stop - self.start

    def __getitem__(self, index: int) -> str:
        return str(self._tx.get(self._kind, self._key, str(self.start + index)))

    def append(self, value: str, ttl: float | None) -> None:
        if self.expired:
            self.keep(0)
        self._tx.put((self._kind, self._key, str(self.stop)), value)
        self.stop += 1
        if ttl is not None:
            self.expires_at = self._tx.now + ttl
            Index(self._tx, *_EXPIRING).add(self._key)

    def keep(self, length: int) -> None:
        """Drop all but the newest items, and save the head."""
        start = self.stop - min(length, len(self))
        for position in range(self.start, start):
            self._tx.delete(self._kind, self._key, str(position))
        self.start, self.expired = start, False
        if not self and self.expires_at is not None:
            self.expires_at = None
            Index(self._tx, *_EXPIRING).remove(self._key)
        head = [self.start, self.stop, self.expires_at]
        self._tx.put((self._kind, self._key), head if self else None)


class Sequences(Journaled, SequenceStorage):
    def push(self, kind: SequenceKind, key: str, value: str, bounds: Bounds) -> Pushed:
        cap, evict, ttl = bounds
        with self._journal.transaction() as tx:
            sequence = _Sequence(tx, kind, key)
            if cap and len(sequence) >= cap and not evict:
                return False, len(sequence)
            sequence.append(value, ttl)
            sequence.keep(cap or len(sequence))
            return True, len(sequence)

    def slice(self, key: str, start: int, stop: int) -> str:
        with self._journal.transaction() as tx:
            sequence = _Sequence(tx, "list", key)
            return ",".join(sequence[index] for index in range(len(sequence))[start:stop])

    def trim(self, key: str, length: int) -> None:
        with self._journal.transaction() as tx:
            _Sequence(tx, "list", key).keep(length)

    def pop(self, key: str) -> str | None:
        with self._journal.transaction() as tx:
            if not (sequence := _Sequence(tx, "queue", key)):
                return None
            value = sequence[0]
            sequence.keep(len(sequence) - 1)
            return value

    def depth(self, key: str) -> int:
        with self._journal.transaction() as tx:
            return len(_Sequence(tx, "queue", key))

    def sweep(self, batch_size: int, dry_run: bool) -> Iterator[int]:
        def visit(tx: Transaction, key: str) -> bool:
            sequence = _Sequence(tx, "list", key)
            expired = sequence.expired
            if expired and not dry_run:
                sequence.keep(0)
            return expired

        return in_batches(self._journal, _EXPIRING, batch_size, visit)

"""Lists and queues in the journal. One ranking has them all, by their expiry."""

from collections.abc import Iterator
from itertools import islice

from chat_state.stores.chat.upkeep import Rewrite
from chat_state.stores.defaults.journal import Journal, Name, Transaction
from chat_state.stores.defaults.ranking import NEVER, Pair, Ranking
from chat_state.stores.sequences import Bounds, Pushed, SequenceKind, SequenceStorage

_ALL = "sequences"


class _Sequence:
    """One list or queue: a head value, and a value for each position from ``start`` to ``stop``."""

    def __init__(self, tx: Transaction, kind: str, key: str) -> None:
        self._tx, self._kind, self._key = tx, kind, key
        head: tuple[int, int, float | None] = tx.get(kind, key) or (0, 0, None)
        self.start, self.stop, self.expires_at = head
        self.expired = self.expires_at is not None and self.expires_at <= tx.now
        self._listed_as = self._pair()

    def __len__(self) -> int:
        return 0 if self.expired else self.stop - self.start

    def __getitem__(self, index: int) -> str:
        return str(self._tx.get(*self.name_of(self.start + index)))

    def name_of(self, position: int) -> Name:
        return self._kind, self._key, str(position)

    def append(self, value: str, ttl: float | None) -> None:
        if self.expired:
            self.keep(0)
        self._tx.put(self.name_of(self.stop), value)
        self.stop += 1
        if ttl is not None:
            self.expires_at = self._tx.now + ttl

    def keep(self, length: int) -> None:
        """Drop all but the newest items, and save the head."""
        start = self.stop - min(length, len(self))
        for position in range(self.start, start):
            self._tx.delete(*self.name_of(position))
        self.start, self.expired = start, False
        self.expires_at = self.expires_at if self else None
        head = [self.start, self.stop, self.expires_at]
        self._tx.put((self._kind, self._key), head if self else None)
        if self._listed_as != self._pair() or not self:
            Ranking(self._tx, _ALL).remove(self._listed_as)
        if self:
            Ranking(self._tx, _ALL).add(self._pair())
        self._listed_as = self._pair()

    def _pair(self) -> Pair:
        return [self.expires_at or NEVER, f"{self._kind}:{self._key}"]


def note_sequence(tx: Transaction, key: str, kind: SequenceKind) -> None:
    """Add a list or queue that an earlier release made to the ranking."""
    (sequence := _Sequence(tx, kind, key)).keep(len(sequence))


class Sequences(SequenceStorage):
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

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

    def put_back(self, key: str, value: str) -> None:
        with self._journal.transaction() as tx:
            sequence = _Sequence(tx, "queue", key)
            sequence.start -= 1
            tx.put(sequence.name_of(sequence.start), value)
            sequence.keep(len(sequence))

    def depth(self, key: str) -> int:
        with self._journal.transaction() as tx:
            return len(_Sequence(tx, "queue", key))

    def sweep(self, batch_size: int, dry_run: bool) -> Iterator[int]:
        page: list[Pair] = []
        while True:
            with self._journal.transaction() as tx:
                oldest = islice(Ranking(tx, _ALL).pairs(page[-1] if page else None), batch_size)
                if not (page := [pair for pair in oldest if pair[0] <= tx.now]):
                    return
                for _, name in () if dry_run else page:
                    _Sequence(tx, *name.split(":", 1)).keep(0)
            yield len(page)

    def rewrite(self, change: Rewrite) -> Iterator[int]:
        """Rewrite all items, a sequence at a time.

        A sequence whose expiry changes meanwhile moves ahead of the cursor.
        """
        pair = None
        while True:
            with self._journal.transaction() as tx:
                if not (pair := next(Ranking(tx, _ALL).pairs(pair), None)):
                    return
                sequence = _Sequence(tx, *pair[1].split(":", 1))
            for name in map(sequence.name_of, range(sequence.start, sequence.stop)):
                with self._journal.transaction() as tx:
                    if is_changed := (old := tx.get(*name)) != (
                        new := old and change(old, pair[1])
                    ):
                        tx.put(name, new)
                yield is_changed

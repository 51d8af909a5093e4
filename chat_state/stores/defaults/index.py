"""An ordered set of ids in pages, since the eleven methods cannot list keys."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import TypeVar

from chat_state.stores.defaults.journal import Journal, Name, Transaction

T = TypeVar("T")
# Every add and remove rewrites one page.
PAGE = 64


class Index:
    """Members stay in the order in which they were added."""

    def __init__(self, tx: Transaction, *name: str) -> None:
        self._tx, self._name = tx, ("index", *name)
        head: list[int] = tx.get(*self._name) or [0, 0, 0]
        self._start, self._stop, self.size = head

    def add(self, member: str) -> None:
        """Add a member at the end, unless it is there."""
        if self._tx.get(*self._name, "member", member) is not None:
            return
        page = self._stop // PAGE
        self._tx.put((*self._name, "member", member), page)
        self._tx.put(self._page_name(page), [*self._page(page), [self._stop, member]])
        self._stop += 1
        self._resize(1)

    def remove(self, member: str) -> None:
        page = self._tx.get(*self._name, "member", member)
        if page is None:
            return
        self._tx.delete(*self._name, "member", member)
        kept = [pair for pair in self._page(page) if pair[1] != member]
        self._tx.put(self._page_name(page), kept or None)
        while self._start < self._stop // PAGE and not self._page(self._start):
            self._start += 1
        self._resize(-1)

    def items(self, after: int | None = None, reverse: bool = False) -> Iterator[tuple[int, str]]:
        """Positions and members, from just past ``after``."""
        first, last = self._start, self._stop // PAGE
        if reverse:
            before = self._stop if after is None else after
            for page in range(min(last, before // PAGE), first - 1, -1):
                yield from ((at, id_) for at, id_ in reversed(self._page(page)) if at < before)
        else:
            past = -1 if after is None else after
            for page in range(max(first, past // PAGE), last + 1):
                yield from ((at, id_) for at, id_ in self._page(page) if at > past)

    def __iter__(self) -> Iterator[str]:
        return (member for _, member in self.items())

    def _page_name(self, page: int) -> Name:
        return (*self._name, "page", str(page))

    def _page(self, page: int) -> list[tuple[int, str]]:
        return self._tx.get(*self._page_name(page)) or []

    def _resize(self, by: int) -> None:
        self.size += by
        self._tx.put(self._name, [self._start, self._stop, self.size] if self.size else None)


def in_batches(
    journal: Journal, name: Name, batch_size: int, visit: Callable[[Transaction, str], bool]
) -> Iterator[int]:
    """Visit a whole index, a transaction for each batch, and count the visits that say true."""
    return map(sum, _visits(journal, name, batch_size, visit))


def found_in(
    journal: Journal, name: Name, visit: Callable[[Transaction, str], T | None]
) -> Iterator[T]:
    """The same, for what the visits find."""
    return filter(None, chain.from_iterable(_visits(journal, name, 1000, visit)))


def _visits(
    journal: Journal, name: Name, batch_size: int, visit: Callable[[Transaction, str], T]
) -> Iterator[list[T]]:
    after = None
    while True:
        with journal.transaction() as tx:
            batch = list(islice(Index(tx, *name).items(after), batch_size))
            results = [visit(tx, member) for _, member in batch]
        if not batch:
            return
        yield results
        after = batch[-1][0]

"""Members in the order of their scores, in pages, since the eleven methods cannot sort."""

from bisect import bisect_right, insort
from collections.abc import Iterator
from typing import Any

from chat_state.stores.defaults.index import PAGE
from chat_state.stores.defaults.journal import Name, Transaction
from chat_state.stores.ids import nonce

Pair = list[Any]
"""A score and its member, as JSON gives them back."""


class Ranking:
    """A directory names the pages, each beside a pair that none of its own is below."""

    def __init__(self, tx: Transaction, *name: str) -> None:
        self._tx, self._name = tx, ("ranking", *name)

    def move(self, member: str, old: float | None, new: float | None) -> None:
        """Change a member's score. With none, it is not in the ranking."""
        if old != new and old is not None:
            self._remove([old, member])
        if old != new and new is not None:
            self._add([new, member])

    def __iter__(self) -> Iterator[Pair]:
        for _, page in self._directory():
            yield from self._tx.get(*self._page_name(page)) or []

    def _add(self, pair: Pair) -> None:
        if not self._directory():
            self._insert_page(0, [pair])
            return
        index, name, pairs = self._page_of(pair)
        insort(pairs, pair)
        if len(pairs) > PAGE:
            self._insert_page(index + 1, pairs[PAGE // 2 :])
            del pairs[PAGE // 2 :]
        self._tx.put(name, pairs)

    def _remove(self, pair: Pair) -> None:
        if not self._directory():
            return
        index, name, pairs = self._page_of(pair)
        pairs = [other for other in pairs if other != pair]
        self._tx.put(name, pairs or None)
        if not pairs:
            pages = self._directory()
            self._tx.put(self._name, pages[:index] + pages[index + 1 :] or None)

    def _insert_page(self, index: int, pairs: list[Pair]) -> None:
        pages, page = self._directory(), nonce()
        self._tx.put(self._page_name(page), pairs)
        self._tx.put(self._name, [*pages[:index], [pairs[0], page], *pages[index:]])

    def _page_of(self, pair: Pair) -> tuple[int, Name, list[Pair]]:
        pages = self._directory()
        # The first page takes all that is below the second, whatever stands beside it.
        index = bisect_right(pages, pair, lo=1, key=lambda page: page[0]) - 1
        name = self._page_name(pages[index][1])
        return index, name, self._tx.get(*name) or []

    def _directory(self) -> list[Any]:
        return self._tx.get(*self._name) or []

    def _page_name(self, page: str) -> Name:
        return (*self._name, page)

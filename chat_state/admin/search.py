"""What a list is asked for, and how its records are read from any store."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from heapq import merge
from itertools import chain, islice
from operator import or_
from typing import Any, Generic, TypeVar

from django.db import connections
from django.db.models import Q
from django.http import HttpRequest, QueryDict

from chat_state.admin import display
from chat_state.admin.sources import Source, sources_of
from chat_state.fields import escape
from chat_state.stores import StateStore
from chat_state.stores.arguments import MAX_KEY_LENGTH
from chat_state.stores.backend import BATCH, Range
from chat_state.stores.codec import Unreadable
from chat_state.stores.schema import Index, Kind

R = TypeVar("R")

PER_PAGE = 50
DEPTH = 2000
"""How many records one search passes over in an index, unless the operator asks for more."""
_MOST_WORDS = 20
_WORD = re.compile(r'"([^"]+)"|(\S+)')


@dataclass(frozen=True)
class Row(Generic[R]):
    """A record, with its channel and the time on its store."""

    source: Source
    record: R
    now: float


class Search:
    """One list's filters and words. It notes if it has stopped short of the end of an index."""

    def __init__(self, request: HttpRequest, query: QueryDict, depth: float = DEPTH) -> None:
        self.request, self.depth, self.is_cut = request, depth, False
        self._query, self._all = query, sources_of(request)
        self.term = self["q"]
        self.words = [phrase or word for phrase, word in _WORD.findall(self.term)][:_MOST_WORDS]
        self.sources = [each for each in self._all if self["channel"] in ("", each.scope.channel)]

    def __getitem__(self, name: str) -> str:
        return self._query.get(name, "").strip()[:MAX_KEY_LENGTH]

    def matches(self, *texts: str) -> bool:
        """Whether each word or quoted phrase is in one of the texts."""
        if not self.words:
            return True
        text = "\n".join(each for each in texts if not isinstance(each, Unreadable))
        # Or a search would give away a button's token, a letter at a time.
        return self._is_in(text) and self._is_in(display.without_tokens(text))

    def _is_in(self, text: str) -> bool:
        folded = text.casefold()
        return all(word.casefold() in folded for word in self.words)

    def in_sql(self, using: str, *columns: str) -> Q:
        """``matches``, for columns. SQLite's ``LIKE`` knows the case of ASCII letters only."""

        def containing(column: str, word: str) -> Q:
            if connections[using].vendor == "sqlite" and not word.isascii():
                return Q((f"{column}__iregex", re.escape(word)))
            return Q((f"{column}__icontains", word))

        words = map(escape, self.words)
        return Q(*(reduce(or_, (containing(each, word) for each in columns)) for word in words))

    def kept(self, found: Iterable[R | None], keep: Callable[[R], object]) -> Iterator[R]:
        """Yield the items that ``keep`` accepts, until ``depth`` others have been passed over."""
        passed = 0
        for each in found:
            if each is not None and keep(each):
                yield each
            elif (passed := passed + 1) >= self.depth:
                self.is_cut = True
                return

    def first(self, found: Iterable[R]) -> list[R]:
        """The first ``depth`` items. Sets ``is_cut`` if there may be more."""
        taken = [*islice(found, None if math.isinf(self.depth) else int(self.depth))]
        self.is_cut |= len(taken) >= self.depth
        return taken

    def scan(
        self,
        store: StateStore,
        index: Index,
        group: tuple[str, ...],
        keep: Callable[[Row[Any]], object],
        **options: Any,
    ) -> Iterator[Row[Any]]:
        """The rows to keep from one group of an index. ``options`` are those of a ``Range``."""
        query = Range(index, group, index.kind.fields, PER_PAGE + 1, **options)
        wanted = {source.scope.id: source for source in self.sources if source.store is store}

        def rows() -> Iterator[Row[Any] | None]:
            for page in store.storage.backend.pages(query, BATCH):
                for record in map(index.kind.load, page):
                    source = wanted.get(_scope_of(record))
                    yield source and Row(source, record, self._all.clocks[store])

        return self.kept(rows(), keep)

    def in_conversation(
        self, key: str, kind: Kind[Any], keep: Callable[[Row[Any]], object]
    ) -> list[Row[Any]]:
        """The rows to keep of the conversation with this key, in each channel."""
        scans = (
            self.scan(store, kind["conversation"], (scope.conversation(key).id,), keep)
            for store, scope, _ in self.sources
        )
        return self.first(chain.from_iterable(scans)) if key else []


def _scope_of(record: Any) -> str:
    return str(getattr(record, "conversation", record).scope)


def merged(
    scans: Iterable[Iterable[Row[R]]], key: Callable[[R], Any], *, descending: bool = False
) -> Iterator[Row[R]]:
    """Several scans, each in the order of ``key``, as one."""
    return merge(*scans, key=lambda row: key(row.record), reverse=descending)


def find(request: HttpRequest, kind: Kind[Any], ids: list[str]) -> list[Row[Any]]:
    """The records with these ids, from any store, in this order."""
    sources, found = sources_of(request), dict[str, Row[Any]]()
    for store, own in sources.by_store.items():
        for record in store.storage.backend.get(kind, ids) if own else ():
            if source := own.get(_scope_of(record)):
                found[record.id] = Row(source, record, sources.clocks[store])
    if len(found) < len(ids):
        sources.require_all()  # The others may be in a store that is away.
    return [found[id_] for id_ in ids if id_ in found]


def without_repeats(*lists: Iterable[Row[Any]]) -> Iterator[Row[Any]]:
    """Chain the lists, and keep only the first row of each record."""
    seen = set[str]()
    for row in chain(*lists):
        if row.record.id not in seen:
            seen.add(row.record.id)
            yield row

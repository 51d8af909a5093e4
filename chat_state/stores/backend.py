"""What a store does for a channel: it reads and writes records, and knows nothing of chat."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from chat_state.exceptions import StoreUnavailable
from chat_state.process.waiting import sleep
from chat_state.stores.blocking import MayBlock
from chat_state.stores.schema import Fields, Index, Kind, Row, Where

T = TypeVar("T")
R = TypeVar("R", bound=tuple[Any, ...])
Found = Sequence[Any]
"""The requested fields' values, then the sort value and the id, which ``Range.after`` takes."""

ID = ("id",)
NOTHING: Mapping[str, Any] = {}
# Holds row locks for milliseconds, and keeps a script of Redis's as short.
BATCH = 500
# Small enough that a page of the largest records still fits in memory.
PAGE = 200
# Each group is one query, and each count of queries is one more statement for a server to keep.
_GROUPS_AT_ONCE = 16


class FromNow(float):
    """In a condition or a bound: so many seconds after the store's present time."""


NOW = FromNow(0)
IS_LIVE: Where = (("expires_at", ">", NOW),)


# Queries


class Get(NamedTuple):
    """A query for the records with these ids that meet the conditions, in any order."""

    kind: Kind[Any]
    ids: Sequence[str]
    fields: Fields = ID
    where: Where = ()
    durable: bool = False
    """Whether what it finds must be on disk when it returns, for an answer such as "duplicate"."""


class Range(NamedTuple):
    """A query for the first records of an index's group, from ``start`` to ``stop`` inclusive."""

    of: Index
    group: tuple[str, ...]
    fields: Fields
    limit: int
    start: float | None = None
    stop: float | None = None
    where: Where = ()
    descending: bool = False
    after: Found | None = None
    """The last two values of the last row of the page before."""
    may_give_up: bool = False
    """Whether it may end early, once very many records have failed ``where``."""


class Count(NamedTuple):
    """A query for the size of one group of an index. The answer is one row."""

    of: Index
    group: tuple[str, ...]


Query = Get | Range | Count


class Rows(NamedTuple):
    clock: float
    found: list[list[Found]]
    """The rows that each query has found."""


# Guards


class Has(NamedTuple):
    """A guard: the record exists and meets the conditions, such as a version or a live lease."""

    kind: Kind[Any]
    id: Any
    where: Where = ()


class Lacks(NamedTuple):
    """A guard: the record does not exist.

    It excludes a rival only if the same write adds the record.
    """

    kind: Kind[Any]
    id: str


Guard = Has | Lacks
Times = Mapping[str, float | None]
"""Fields to set by the store's clock, each with its seconds from now."""


# Writes


class Add(NamedTuple):
    """Store a new record. The store gives it its number in each index that ``is_numbered``."""

    kind: Kind[Any]
    row: Row
    times: Times = NOTHING
    cap: int | None = None
    """Delete the group's records in ``capped_index`` that are at least this many numbers older."""


class Put(NamedTuple):
    """Store a record, or set these fields of the one that has its id."""

    kind: Kind[Any]
    row: Row
    times: Times = NOTHING
    keeps: Fields = ()
    """The fields that keep their stored value, if they have one. None of them may be content."""
    adds: Fields = ()
    """The fields whose number is added to the stored one."""


class Patch(NamedTuple):
    """Set fields of the records with these ids that exist and meet the conditions."""

    kind: Kind[Any]
    ids: Sequence[str]
    row: Mapping[str, Any] = NOTHING
    times: Times = NOTHING
    keeps: Fields = ()
    where: Where = ()
    skips_locked: bool = False
    """Whether to pass over a record that someone has locked, and not wait for it."""


class Delete(NamedTuple):
    """Remove the records with these ids that meet the conditions, with their children."""

    kind: Kind[Any]
    ids: Sequence[Any]
    where: Where = ()


Write = Add | Put | Patch | Delete


class Applied(NamedTuple):
    counts: Sequence[int]
    """How many records each write has found, or stored."""


class Refused(NamedTuple):
    guard: Guard
    """The first guard that did not hold."""


class TransactionLost(StoreUnavailable):
    """A user's transaction lost its connection. It has either rolled back or committed."""


class Backend(MayBlock, ABC):
    """One store's records, for one key prefix."""

    using: str | None = None
    """The Django database that has the records, if they are in one."""

    @abstractmethod
    def read(self, queries: Iterable[Query], *, to_write: bool = False) -> Rows:
        """Answer all queries as of one moment, in one round trip. Damaged records are left out.

        ``to_write`` says that a write may follow, which SQLite must know inside a transaction.
        """

    @abstractmethod
    def write(self, guards: Sequence[Guard], changes: Iterable[Write]) -> Applied | Refused:
        """Make all of the writes if all of the guards hold, and otherwise none.

        No two of the writes may be to one record. They are durable when this returns.
        """

    @abstractmethod
    def ids(self, kind: Kind[Any]) -> Iterator[list[str]]:
        """Pages of the ids of all records of a kind that has content and no parent."""

    @abstractmethod
    def groups(self, index: Index) -> Iterable[str]:
        """The groups of an index that ``lists_groups``. Some may be of another key prefix."""

    def reconnect(self) -> None:  # Only a backend that keeps connections needs it.
        """Have the next call use a new connection: the last one has gone silent."""

    def contended(self, record: Has, try_again: Callable[[], T]) -> T:
        """Try again after a lost race for a record. A backend that can make rivals queue does."""
        sleep(random.uniform(0, 0.004))
        return try_again()

    def users_transaction(
        self,
    ) -> AbstractContextManager[Callable[[Has, Add], Applied | Refused]]:
        """A transaction on ``using`` for a user's own writes, with a call that adds one of ours.

        That call locks only what it adds, and is ``Refused`` by a ``Lacks`` if that exists. The
        block raises ``TransactionLost`` where it can be run again.
        """
        raise NotImplementedError(f"{type(self).__name__} is not in a Django database.")

    # Shorthands

    def find(self, query: Query) -> list[Found]:
        return self.read([query]).found[0]

    def get(self, kind: Kind[R], ids: Sequence[str]) -> list[R]:
        """The records with these ids that exist, in any order."""
        pages = (ids[at : at + BATCH] for at in range(0, len(ids), BATCH))
        return [kind.load(row) for page in pages for row in self.find(Get(kind, page, kind.fields))]

    def pages(self, query: Range, later_size: int = 0) -> Iterator[list[Found]]:
        """All that a range holds, ``limit`` at a time. Its records may be deleted meanwhile.

        ``later_size`` is for the pages after the first.
        """
        while page := self.find(query):
            yield page
            if len(page) < query.limit:
                return
            query = query._replace(after=page[-1][-2:], limit=later_size or query.limit)

    def values(self, index: Index, group: tuple[str, ...], fields: Fields) -> Iterator[Found]:
        """Some small fields of each record of one group."""
        return (row for page in self.pages(Range(index, group, fields, BATCH)) for row in page)

    def records(self, index: Index, *group: str, where: Where = ()) -> Iterator[Any]:
        """The records of one group, in their order."""
        pages = self.pages(Range(index, group, index.kind.fields, PAGE, where=where))
        return (index.kind.load(row) for page in pages for row in page)

    def first_of_each(self, index: Index, groups: list[str], fields: Fields) -> dict[str, Found]:
        """The first record of each of these groups that has any."""
        first: dict[str, Found] = {}
        for at in range(0, len(groups), _GROUPS_AT_ONCE):
            some = groups[at : at + _GROUPS_AT_ONCE]
            found = self.read([Range(index, (group,), fields, 1) for group in some]).found
            first |= {group: rows[0] for group, rows in zip(some, found, strict=True) if rows}
        return first

    def apply(self, *writes: Write) -> Sequence[int]:
        """Make writes that have no guard, and give their counts."""
        outcome = self.write((), writes)
        assert isinstance(outcome, Applied)
        return outcome.counts

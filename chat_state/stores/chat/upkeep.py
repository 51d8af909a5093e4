"""Sweeps, erasure and rotation, for any kind of record. Each follows from the declarations."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from chat_state.fields import escape, unescape
from chat_state.stores.backend import (
    BATCH,
    ID,
    NOW,
    Applied,
    Backend,
    Delete,
    Get,
    Has,
    Patch,
    Query,
    Range,
)
from chat_state.stores.kinds import KINDS
from chat_state.stores.records import Conversation, Scope
from chat_state.stores.schema import CONVERSATION_FIELDS, Index, Kind, Where

Rewrite = Callable[[str, str], str]
"""Takes stored content and its place, and returns the text to store, which may be the same."""
Counts = Counter[Kind[Any]]

# More ids than this in one statement would pass SQLite's limit on parameters.
_LARGEST_BATCH = 10_000
# A record may hold 8 MiB.
_REWRITTEN_AT_ONCE = 50


def sweep(backend: Backend, name: str, batch_size: int, dry_run: bool) -> Iterator[int]:
    """Remove the expired records of the kinds that are ``swept_as`` this name."""
    for kind in (each for each in KINDS if each.swept_as == name and "expiry" in each.indexes):
        expired = Range(kind["expiry"], (), ID, batch_size, stop=NOW, where=kind.expires_if)
        # The conditions are tested again, for a record may have been renewed since it was read.
        is_still: Where = (("expires_at", "<=", NOW), *kind.expires_if)
        yield from (
            map(len, backend.pages(expired))
            if dry_run
            else delete_range(backend, expired, is_still)
        )


def delete_range(backend: Backend, query: Range, where: Where = ()) -> Iterator[int]:
    """Delete a page at a time, and give the size of each."""
    for page in backend.pages(query._replace(limit=min(query.limit, _LARGEST_BATCH))):
        yield backend.apply(Delete(query.of.kind, [row[0] for row in page], where))[0]


def delete_older(backend: Backend, old: Range, dry_run: bool) -> Iterator[int]:
    """Delete a range of records whatever their own expiry. Call it after ``sweep``."""
    if not dry_run:
        return delete_range(backend, old)
    # A dry run has counted, and left, those that have expired by themselves.
    now, pages = backend.read([]).clock, backend.pages(old._replace(fields=("expires_at",)))
    return (sum((row[0] or math.inf) > now for row in page) for page in pages)


def delete_all(
    backend: Backend, indexes: Sequence[Index], group: str, also: Sequence[Delete] = ()
) -> Counts:
    """Delete one group of each of these indexes. If all are small, that is a read and a write."""
    counts: Counts = Counter()
    queries = [Range(index, (group,), ID, BATCH) for index in indexes]
    while queries or also:
        pages = [*zip(queries, backend.read(queries).found, strict=True)]
        found = [Delete(query.of.kind, [row[0] for row in page]) for query, page in pages if page]
        if deletes := [*found, *also]:
            counts.update(
                dict(zip([d.kind for d in deletes], backend.apply(*deletes), strict=True))
            )
        also = ()
        queries = [
            query._replace(after=page[-1][-2:]) for query, page in pages if len(page) == BATCH
        ]
    return counts


def erase_conversation(
    backend: Backend, conversation: Conversation, kinds: Iterable[Kind[Any]]
) -> Counts:
    """Delete a conversation's records of these kinds. A kind's ``expires_if`` must hold too."""
    kinds = [*kinds]
    indexes = [kind["conversation"] for kind in kinds if "conversation" in kind.indexes]
    own = [Delete(k, (conversation.id,), k.expires_if) for k in kinds if k.one_per_conversation]
    return delete_all(backend, indexes, conversation.id, own)


def erase_user(backend: Backend, user_ref: str, kinds: Iterable[Kind[Any]]) -> Counts:
    """Delete the user's records of these kinds."""
    return delete_all(backend, [kind["user"] for kind in kinds if "user" in kind.indexes], user_ref)


def conversation_keys(backend: Backend, scope: Scope) -> Iterator[str]:
    """The conversation keys of all records that have an index ``channel``. They may repeat."""
    for kind in (each for each in KINDS if "channel" in each.indexes):
        key = ("key",) if kind.one_per_conversation else ("conversation",)
        yield from (unescape(row[0]) for row in backend.values(kind["channel"], (scope.id,), key))


def find_conversation(backend: Backend, id_: str) -> Conversation | None:
    """Find a conversation's names in any of its records, since an idle one has no head."""
    own = [Get(k, (id_,), Conversation._fields) for k in KINDS if k.one_per_conversation]
    indexes = (kind["conversation"] for kind in KINDS if "conversation" in kind.indexes)
    others = [Range(index, (id_,), CONVERSATION_FIELDS, 1) for index in indexes]
    found = (row for rows in backend.read([*own, *others]).found for row in rows)
    return next((Conversation(*map(unescape, row[:4])) for row in found), None)


def rewrite(backend: Backend, change: Rewrite) -> Iterator[int]:
    """Replace each piece of content that is still as it was read, and count them."""
    for kind in (each for each in KINDS if each.content and not each.parent):
        for ids in backend.ids(kind):
            yield _rewrite(backend, kind, ids, change)
            for child in (each for each in kind.children if each.content):
                for id_ in ids:
                    own = [row[0] for row in backend.values(child["parent"], (id_,), ID)]
                    yield _rewrite(backend, child, own, change)


def _rewrite(backend: Backend, kind: Kind[Any], ids: list[str], change: Rewrite) -> int:
    count = 0
    for at in range(0, len(ids), _REWRITTEN_AT_ONCE):
        query: Query = Get(kind, ids[at : at + _REWRITTEN_AT_ONCE], ("id", *kind.content))
        for id_, *values in backend.find(query):
            for name, old in zip(kind.content, values, strict=False):
                is_text = name in kind.text
                new = change(unescape(old) if is_text else old, kind.label(id_, name))
                if (new := escape(new) if is_text else new) != old:
                    # As a guard: MySQL would refuse one statement with two large values.
                    as_read = Has(kind, id_, ((name, "=", old),))
                    outcome = backend.write([as_read], [Patch(kind, (id_,), {name: new})])
                    count += isinstance(outcome, Applied)
    return count

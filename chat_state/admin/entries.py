"""Finding transcript entries quickly among millions."""

from collections.abc import Iterable, Iterator
from datetime import date, datetime, time, timedelta
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

from django.core.exceptions import BadRequest
from django.db.models import Q
from django.http import HttpRequest
from django.utils import timezone

from chat_state.admin.search import PER_PAGE, Row, Search, find, merged
from chat_state.admin.sources import Source, sources_of
from chat_state.models import TranscriptEntry
from chat_state.stores import encryption
from chat_state.stores.backend import PAGE, Range
from chat_state.stores.chat.transcripts import is_live
from chat_state.stores.database.queries import distinct
from chat_state.stores.kinds import ENTRY
from chat_state.stores.records import Entry

EntryRow = Row[Entry]


def is_visible(row: EntryRow) -> bool:
    """Whether an entry is within its own retention, and within its channel's current one."""
    return is_live(row.record, row.now, row.source.retention)


def ids_meant_by(request: HttpRequest, actor: str) -> list[str]:
    """The user ids of an actor that was typed without its platform.

    Only a database has an index of platforms. Elsewhere they are those of the newest entries.
    """
    platforms = {"slack", "telegram", "web"}
    for source in (each for each in sources_of(request) if not each.storage.backend.using):
        newest = Range(ENTRY["channel"], (source.scope.id,), ("platform",), PAGE, descending=True)
        platforms.update(row[0] for row in source.storage.backend.find(newest))
    for using in sources_of(request).databases:
        platforms.update(
            row[0] for row in distinct(TranscriptEntry.objects.using(using), "platform")
        )
    return [f"{platform}:{actor.strip()}" for platform in sorted(platforms)] + [actor.strip()]


class EntrySearch:
    """The entries that a list asks for, the newest first."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._users = ids_meant_by(search.request, search["user"]) if search["user"] else []
        self._user_refs = {s.scope.user_ref(user) for s in search.sources for user in self._users}
        self._labels = {name: search[name] for name in ("platform", "role") if search[name]}
        self._start, self._stop = _day(search["date"])

    def __iter__(self) -> Iterator[EntryRow]:
        search, key = self._search, self._search["conversation"]
        if self._users or key:
            return self._newest(self._of(self._users, "" if self._users else key, self._has_words))
        named = self._newest(
            self._of(ids_meant_by(search.request, search.term), search.term, self._fits)
            if search.term
            else []
        )
        if first := next(named, None):
            # To look for an id in all text would make the commonest search the slowest.
            return self._newest([chain([first], named), *map(self._scanned, search.sources)])
        can_ask = self._labels or (search.words and not encryption.keys())
        in_sql = [each for each in search.sources if can_ask and each.storage.backend.using]
        scans = [self._scanned(each) for each in search.sources if each not in in_sql]
        return self._newest(
            [
                *scans,
                *(self._in_sql(using, in_sql) for using in sources_of(search.request).databases),
            ]
        )

    def _fits(self, row: EntryRow) -> bool:
        """Whether an entry passes all filters. The search words are not tested."""
        entry = row.record
        return (
            is_visible(row)
            and (self._start or 0) <= entry.created_at < (self._stop or entry.created_at + 1)
            and all(getattr(entry, name) == value for name, value in self._labels.items())
            and self._search["conversation"] in ("", entry.conversation.key)
            and (not self._users or entry.user_ref in self._user_refs)
        )

    def _has_words(self, row: EntryRow) -> bool:
        return self._fits(row) and self._search.matches(row.record.text)

    def _of(self, users: list[str], key: str, keep: Any) -> Iterator[Iterator[EntryRow]]:
        """A scan for each of these users, and for this conversation, in each channel."""
        for store, scope, _ in self._search.sources:
            groups = [("user", scope.user_ref(user)) for user in users]
            for index, ref in groups + [("conversation", scope.conversation(key).id)] * bool(key):
                yield self._search.scan(store, ENTRY[index], (ref,), keep, descending=True)

    def _scanned(self, source: Source) -> Iterator[EntryRow]:
        bounds = {"start": self._start, "stop": self._stop, "descending": True}
        group = (source.scope.id,)
        return self._search.scan(source.store, ENTRY["channel"], group, self._has_words, **bounds)

    def _in_sql(self, using: str, sources: list[Source]) -> Iterator[EntryRow]:
        """Search in SQL, which can look through all entries, and not only the newest."""
        search = self._search
        scopes = [each.scope.id for each in sources if each.storage.backend.using == using]
        if not all(value.isascii() and value.isprintable() for value in self._labels.values()):
            return
        wanted = Q(scope__in=scopes, **self._labels)
        wanted &= Q() if encryption.keys() else search.in_sql(using, "text")
        wanted &= Q(created_at__gte=self._start, created_at__lt=self._stop) if self._start else Q()
        rows = TranscriptEntry.objects.using(using).filter(wanted).order_by("-id")

        def candidates() -> Iterator[EntryRow]:
            pairs = rows.values_list("id", "entry_id")
            older, size = pairs, PER_PAGE + 1
            while page := [*older[:size]]:
                yield from find(search.request, ENTRY, [entry_id for _, entry_id in page])
                if len(page) < size:
                    return
                older, size = pairs.filter(id__lt=page[-1][0]), 10 * PER_PAGE

        yield from search.kept(candidates(), self._has_words)

    def _newest(self, scans: Iterable[Iterable[EntryRow]]) -> Iterator[EntryRow]:
        """Merge scans, newest first. An entry that two scans find is given once."""
        rows = merged(scans, attrgetter("created_at", "id"), descending=True)
        return (next(same) for _, same in groupby(rows, attrgetter("record.id")))


def _day(text: str) -> tuple[float | None, float | None]:
    """When the day with this ISO date begins and ends, in the current time zone."""
    if not text:
        return None, None
    try:
        start = datetime.combine(date.fromisoformat(text), time(), timezone.get_current_timezone())
        return start.timestamp(), (start + timedelta(days=1)).timestamp()
    except (ValueError, OverflowError) as error:
        raise BadRequest("date must be as in 2027-01-31.") from error

"""Subscriptions and cache entries. A cache value may be a secret, so it is never even read."""

from collections.abc import Iterable, Iterator
from itertools import chain, count
from typing import Any, NamedTuple

from django.contrib import admin
from django.db.models import Func, IntegerField, QuerySet
from django.http import HttpRequest
from django.template.defaultfilters import filesizeformat
from django.utils.translation import gettext_lazy as _

from chat_state import models
from chat_state.admin import display
from chat_state.admin.lists import CHANNEL, ListAdmin
from chat_state.admin.search import PER_PAGE, Row, Search
from chat_state.admin.sources import database_store, sources_of
from chat_state.stores import DatabaseStore, StateStore
from chat_state.stores.database.clock import Now
from chat_state.stores.kinds import SUBSCRIPTION
from chat_state.stores.listing import Keyspace, Listed

_ALSO_SEARCHED = {"lock": ("owner",)}


class KeyRow(NamedTuple):
    """One of a store's own keys, with the time on that store."""

    store: StateStore
    listed: Listed
    now: float


class _Bytes(Func):
    function = "OCTET_LENGTH"
    output_field = IntegerField()

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        return self.as_sql(compiler, connection, template="LENGTH(CAST(%(expressions)s AS BLOB))")


def own_keys(search: Search, keyspace: Keyspace) -> Iterator[KeyRow]:
    """One keyspace's keys: in each database under any key prefix, then in the other stores."""
    for using in sources_of(search.request).databases:
        wanted = (
            _table(keyspace)
            .using(using)
            .filter(search.in_sql(using, "key", *_ALSO_SEARCHED.get(keyspace, ())))
        )
        for start in count(0, 10 * PER_PAGE):
            page = _from_table(using, wanted[start : start + 10 * PER_PAGE])
            yield from page
            if len(page) < 10 * PER_PAGE:
                break
    for store, now in sources_of(search.request).clocks.items():
        if list_keys := getattr(store, "list_keys", None):
            found = search.kept(list_keys(keyspace, search.matches), bool)
            yield from (KeyRow(store, listed, now) for listed in found)


def _table(keyspace: Keyspace) -> QuerySet[Any]:
    if keyspace == "lock":
        return models.Lock.objects.annotate(now=Now()).order_by("-expires_at")
    if keyspace == "value":
        sized = models.CacheEntry.objects.annotate(now=Now(), size=_Bytes("value"))
        return sized.defer("value").order_by("id")
    return models.Subscription.objects.annotate(now=Now()).filter(scope="").order_by("id")


def _from_table(using: str, rows: Iterable[Any]) -> list[KeyRow]:
    found, stores = list[KeyRow](), dict[str, StateStore]()
    for row in rows:
        fields = {name: vars(row)[name] for name in Listed._fields if name in vars(row)}
        fields |= {k: v.timestamp() for k, v in fields.items() if k.endswith("_at") and v}
        stores[row.prefix] = stores.get(row.prefix) or database_store(using, row.prefix)
        found.append(KeyRow(stores[row.prefix], Listed(row.prefix, **fields), row.now.timestamp()))
    return found


class KeysAdmin(ListAdmin):
    template = "keys"
    search_hint = _("Words from a key")

    def context(self, search: Search, rows: list[Any]) -> dict[str, Any]:
        stores = sources_of(search.request).clocks
        others = (
            s for s in stores if not (isinstance(s, DatabaseStore) or hasattr(s, "list_keys"))
        )
        return {"unlisted": sorted({type(store).__name__ for store in others})}


@admin.register(models.Subscription)
class SubscriptionAdmin(KeysAdmin):
    headings = (_("key"), _("channel"), _("key prefix"))
    filters = (CHANNEL,)

    def rows(self, search: Search) -> Iterable[Row[Any] | KeyRow]:
        def keep(row: Row[Any]) -> bool:
            return search.matches(row.record.key)

        index = SUBSCRIPTION["channel"]
        scans = (search.scan(each.store, index, (each.scope.id,), keep) for each in search.sources)
        return chain(*scans, () if search["channel"] else own_keys(search, "subscription"))

    def cells(self, request: HttpRequest, rows: list[Any]) -> Iterable[list[object]]:
        for row in rows:
            if isinstance(row, KeyRow):
                yield [display.text(row.listed.key), "-", display.text(row.listed.key_prefix)]
            else:
                where = row.record.where
                link = display.conversation_link(self.admin_site, request, where)
                yield [link, display.text(where.channel), display.text(row.source.store.key_prefix)]


@admin.register(models.CacheEntry)
class CacheEntryAdmin(KeysAdmin):
    headings = (_("key"), _("size"), _("time left"), _("key prefix"))

    def rows(self, search: Search) -> Iterable[KeyRow]:
        return own_keys(search, "value")

    def cells(self, request: HttpRequest, rows: list[Any]) -> Iterable[list[object]]:
        for _store, listed, now in rows:
            yield [
                display.text(listed.key),
                filesizeformat(listed.size),
                display.time_left(listed.expires_at, now),
                display.text(listed.key_prefix),
            ]

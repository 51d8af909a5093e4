"""Subscriptions and cache entries. A cache value may be a secret, so it is never even read."""

from typing import Any

from django.contrib import admin
from django.db.models import Func, IntegerField, QuerySet
from django.http import HttpRequest
from django.template.defaultfilters import filesizeformat
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display
from chat_state.admin.base import ReadOnlyAdmin
from chat_state.admin.filters import ChannelFilter
from chat_state.models import CacheEntry, Subscription


class _Bytes(Func):
    function = "OCTET_LENGTH"
    output_field = IntegerField()

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        return self.as_sql(compiler, connection, template="LENGTH(CAST(%(expressions)s AS BLOB))")


class KeyedAdmin(ReadOnlyAdmin):
    list_display_links = None
    search_fields = ("key",)

    @admin.display(description=_("key"))
    def key_(self, row: Any) -> str:
        return display.text(row.key)

    @admin.display(description=_("key prefix"))
    def prefix_(self, row: Any) -> str:
        return display.text(row.prefix)


@admin.register(Subscription)
class SubscriptionAdmin(KeyedAdmin):
    list_display = fields = ("conversation", "channel_", "prefix_")
    list_filter = (ChannelFilter,)

    @admin.display(description=_("key"))
    def conversation(self, row: Any) -> str:
        if not row.channel:
            return self.key_(row)
        return display.conversation_link(self.admin_site, row.request, row.id, row.key)

    @admin.display(description=_("channel"))
    def channel_(self, row: Any) -> str:
        return display.text(row.channel)


@admin.register(CacheEntry)
class CacheEntryAdmin(KeyedAdmin):
    list_display = fields = ("key_", "size", "time_left", "prefix_")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        rows: QuerySet[Any] = super().get_queryset(request).annotate(bytes=_Bytes("value"))
        return rows.defer("value")

    @admin.display(description=_("size"), ordering="bytes")
    def size(self, row: Any) -> str:
        return filesizeformat(row.bytes)

    @admin.display(description=_("time left"), ordering="expires_at")
    def time_left(self, row: Any) -> str:
        return display.time_left(row.expires_at, row.now)

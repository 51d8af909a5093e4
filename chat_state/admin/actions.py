from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display, where
from chat_state.admin.columns import ConversationColumn
from chat_state.admin.filters import ChannelFilter
from chat_state.admin.operations import OperableAdmin, Operation
from chat_state.models import Action
from chat_state.runtime.actions import Terms
from chat_state.runtime.turns import operations as engine
from chat_state.stores.database.clock import Now
from chat_state.stores.database.rows import conversation_of


class DecidedFilter(admin.SimpleListFilter):
    """Pending or decided."""

    title = _("status")
    parameter_name = "status"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("pending", _("pending")), ("decided", _("decided"))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not self.value():
            return queryset
        return queryset.filter(decided_at__isnull=self.value() == "pending")


@admin.register(Action)
class ActionAdmin(ConversationColumn, OperableAdmin):
    """Live callbacks and approvals, never with their tokens."""

    list_display = ("name_", "status", "conversation_", "decided", "time_left")
    list_filter = (DecidedFilter, ChannelFilter)
    search_fields = ("name", "conversation", "decided_by")
    ordering = ("-expires_at",)
    operations = (
        Operation(
            "revoke",
            _("Revoke"),
            "revoke_action",
            _("Its buttons will answer that they have expired."),
            rows=lambda: Action.objects.using(where.database()),
            describe=lambda row: format_html(
                "{}: {}", display.text(row.conversation), display.text(row.name)
            ),
            perform=lambda row: engine.revoke(
                where.store_of(row.prefix), conversation_of(row), row.id
            ),
            applies=lambda row: row.decided_at is None,
        ),
    )

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return super().get_queryset(request).filter(expires_at__gt=Now()).defer("terms")

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        data = ["data"] if display.may_read_text(request) else []
        return [*self.list_display, "created", "allowed", *data]

    @admin.display(description=_("name"))
    def name_(self, action: Any) -> str:
        return display.text(action.name)

    @admin.display(description=_("status"))
    def status(self, action: Any) -> str:
        if action.decided_at is None:
            return display.badge(gettext("pending"), "")
        return display.badge(display.text(action.choice or gettext("timed out")), "good")

    @admin.display(description=_("decided"), ordering="decided_at")
    def decided(self, action: Any) -> str | None:
        when = display.moment(action.decided_at)
        return when and display.with_note(display.text(action.decided_by), when)

    @admin.display(description=_("created"))
    def created(self, action: Any) -> str | None:
        return display.moment(action.created_at)

    @admin.display(description=_("time left"), ordering="expires_at")
    def time_left(self, action: Any) -> str:
        return display.time_left(action.expires_at, action.now)

    @admin.display(description=_("who may click"))
    def allowed(self, action: Any) -> str:
        if (terms := Terms.unpack(action.terms)) and terms.allowed is None:
            return gettext("anyone")
        return display.text(", ".join((terms and terms.allowed) or ()), display.PAGE)

    @admin.display(description=_("data"))
    def data(self, action: Any) -> str:
        terms = Terms.unpack(action.terms)
        return display.json_block(terms and terms.data)

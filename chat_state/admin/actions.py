import json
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
from chat_state.admin.stored import content, conversation_of, terms_of
from chat_state.contrib.agents.approvals import calls_asked_about
from chat_state.models import Action
from chat_state.runtime.upkeep import operations as engine
from chat_state.stores.database.clock import Now


class DecidedFilter(admin.SimpleListFilter):
    title = _("status")
    parameter_name = "status"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("pending", _("pending")), ("decided", _("decided"))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not self.value():
            return queryset
        return queryset.filter(decided_at__isnull=self.value() == "pending")


def _about(action: Any) -> str:
    """The calls that an agent asks about, or else its data, for those who may read that."""
    if not display.may_read_text(action.request):
        return ""
    if (terms := terms_of(action)) is None:
        return str(display.UNREADABLE)
    return ", ".join(calls_asked_about(terms.data)) or json.dumps(terms.data, ensure_ascii=False)


def _describe(action: Any) -> str:
    names = map(display.text, (action.conversation, action.name, _about(action)))
    return format_html(
        "{}: {} {} ({}, {})", *names, action.id[:6], display.moment(action.created_at)
    )


@admin.register(Action)
class ActionAdmin(ConversationColumn, OperableAdmin):
    """Live callbacks and approvals, never with their tokens."""

    list_display = ("name_", "status", "conversation_", "created")
    list_filter = (DecidedFilter, ChannelFilter)
    search_fields = ("name", "conversation", "decided_by")
    ordering = ("-expires_at",)
    operations = (
        Operation(
            name="revoke",
            label=_("Revoke"),
            permission="revoke_action",
            warning=_("Its buttons will answer that they have expired."),
            rows=lambda: Action.objects.using(where.database()),
            describe=_describe,
            perform=lambda row: engine.revoke(
                where.turns_of(row.prefix), conversation_of(row), row.id
            ),
            applies=lambda row: row.decided_at is None,
            only_for=_("Only an undecided action can be revoked."),
        ),
    )

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return super().get_queryset(request).filter(expires_at__gt=Now())

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        data = ["data"] if display.may_read_text(request) else []
        return [*self.list_display, "user", "decided", "allowed", *data]

    @admin.display(description=_("name"))
    def name_(self, action: Any) -> str:
        """With what tells two of one name apart."""
        about = display.text(f"{action.id[:6]} {_about(action)}", 80)
        return display.with_note(display.text(action.name), about)

    @admin.display(description=_("user"))
    def user(self, action: Any) -> str:
        terms = terms_of(action)
        return display.user_link(self.admin_site, action.request, terms and terms.user_id)

    @admin.display(description=_("status"))
    def status(self, action: Any) -> str:
        if action.decided_at is None:
            return display.badge(gettext("pending"), "")
        terms = terms_of(action)
        unchosen = gettext("superseded") if terms and terms.superseded else gettext("timed out")
        choice = display.badge(display.text(action.choice or unchosen), "plain")
        return display.with_note(choice, display.text(action.decided_by))

    @admin.display(description=_("decided"))
    def decided(self, action: Any) -> str:
        return display.moment(action.decided_at)

    @admin.display(description=_("created"), ordering="expires_at")
    def created(self, action: Any) -> str:
        left = gettext("expires in %s") % display.time_left(action.expires_at, action.now)
        return display.with_note(display.moment(action.created_at), left)

    @admin.display(description=_("who may click"))
    def allowed(self, action: Any) -> str:
        if (terms := terms_of(action)) and terms.allowed is None:
            return gettext("anyone")
        if terms and terms.is_for_staff:
            return gettext("staff")
        return display.text(", ".join((terms and terms.allowed) or ()), display.PAGE)

    @admin.display(description=_("data"))
    def data(self, action: Any) -> str:
        terms = terms_of(action)
        if terms and calls_asked_about(terms.data):
            return display.block(_about(action))
        return display.json_block(terms.data) if terms else display.block(content(action, "terms"))

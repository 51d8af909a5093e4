from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display, where
from chat_state.admin.columns import ConversationColumn
from chat_state.admin.filters import ChannelFilter
from chat_state.admin.operations import OperableAdmin, Operation
from chat_state.exceptions import ChatStateError
from chat_state.models import Turn
from chat_state.runtime.turns import operations as engine
from chat_state.stores.database.clock import live
from chat_state.stores.records import AWAITS_SUBSCRIPTION, Scope


def status_badge(turn: Any) -> str:
    if turn.status == "running" and turn.lease_until <= turn.now:
        return display.badge(gettext("stalled"), "bad")
    tone = {"running": "good", "failed": "bad"}.get(turn.status, "")
    return display.badge(turn.get_status_display(), tone)


def wait_time(turn: Any) -> str:
    is_waiting = turn.status in ("waiting", AWAITS_SUBSCRIPTION)
    return display.between(
        turn.queued_at, turn.now if is_waiting else turn.started_at or turn.queued_at
    )


def _retry(turn: Turn) -> bool:
    if (channel := where.channel_of(turn.scope)) is None:
        raise ChatStateError(gettext("The turn's channel is no longer in this project."))
    return channel.retry(turn.id)


def _discard(turn: Turn) -> bool:
    store = where.store_of(turn.prefix)
    return engine.discard(store, Scope(turn.scope, turn.channel), turn.id) is not None


def _on_failed(name: str, label: Any, warning: Any, perform: Any) -> Operation:
    return Operation(
        name,
        label,
        f"{name}_turn",
        warning,
        rows=lambda: Turn.objects.using(where.database()),
        describe=lambda turn: format_html(
            "{}: {}", display.text(turn.conversation), display.event(turn.payload)
        ),
        perform=perform,
        applies=lambda turn: turn.status == "failed",
    )


RETRY = _on_failed(
    "retry", _("Retry"), _("The handler runs again, without the steps that it completed."), _retry
)
DISCARD = _on_failed("discard", _("Discard"), _("The message is deleted, unanswered."), _discard)


class StatusFilter(admin.SimpleListFilter):
    """Waiting, running, failed, or a pending timer."""

    title = _("status")
    parameter_name = "status"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [
            ("waiting", _("waiting")),
            ("running", _("running")),
            ("failed", _("failed")),
            ("pending", _("pending timer")),
        ]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        wanted = {
            "waiting": ["waiting", AWAITS_SUBSCRIPTION],
            "running": ["running"],
            "failed": ["failed"],
            "pending": ["pending"],
        }
        return queryset.filter(status__in=wanted.get(v, [])) if (v := self.value()) else queryset


@admin.register(Turn)
class TurnAdmin(ConversationColumn, OperableAdmin):
    """Unfinished and failed turns."""

    list_display = ("event", "status_", "conversation_", "attempt", "waited")
    fields = (
        *("id", "status_", "conversation_", "message", "queued", "waited"),
        *("attempt", "deaths", "holder", "traceback"),
    )
    list_filter = (StatusFilter, ChannelFilter)
    search_fields = ("conversation",)
    search_help_text = _("A conversation, or a turn's id from the log.")
    ordering = ("-queued_at",)
    operations = (RETRY, DISCARD)
    actions = ("retry", "discard")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return super().get_queryset(request).filter(live())

    def has_retry_permission(self, request: HttpRequest) -> bool:
        """The admin asks this before it offers the bulk retry."""
        return self.may(request, RETRY.permission)

    def has_discard_permission(self, request: HttpRequest) -> bool:
        """The admin asks this before it offers the bulk discard."""
        return self.may(request, DISCARD.permission)

    @admin.action(description=_("Retry the selected failed turns"), permissions=["retry"])
    def retry(self, request: HttpRequest, turns: QuerySet[Turn]) -> HttpResponse:
        return self.confirm(request, RETRY, list(turns.filter(status="failed")))

    @admin.action(description=_("Discard the selected failed turns"), permissions=["discard"])
    def discard(self, request: HttpRequest, turns: QuerySet[Turn]) -> HttpResponse:
        return self.confirm(request, DISCARD, list(turns.filter(status="failed")))

    @admin.display(description=_("event"))
    def event(self, turn: Any) -> str:
        cause = display.text(turn.error.strip().rpartition("\n")[2], 80)
        return display.with_note(display.event(turn.payload, 60), cause)

    @admin.display(description=_("event"))
    def message(self, turn: Any) -> str:
        return display.event(turn.payload, display.PAGE)

    @admin.display(description=_("status"), ordering="status")
    def status_(self, turn: Any) -> str:
        return status_badge(turn)

    @admin.display(description=_("queued"))
    def queued(self, turn: Any) -> str | None:
        return display.moment(turn.queued_at)

    @admin.display(description=_("waited"))
    def waited(self, turn: Any) -> str:
        return wait_time(turn)

    @admin.display(description=_("holder"))
    def holder(self, turn: Any) -> str:
        return display.holder(turn.owner)

    @admin.display(description=_("last error"))
    def traceback(self, turn: Any) -> str:
        return turn.error and display.block(turn.error)

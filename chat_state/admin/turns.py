"""The list of unfinished and failed turns and timers, and the page of one."""

from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display, where
from chat_state.admin.columns import ConversationColumn
from chat_state.admin.failures import DISCARD, RETRY, RETRY_FRESH, FailuresAdmin, describe
from chat_state.admin.filters import ChannelFilter, InputFilter
from chat_state.admin.operations import Operation
from chat_state.admin.stored import content, conversation_of
from chat_state.models import Turn
from chat_state.runtime import events
from chat_state.runtime.engine.suspects import GROUPS
from chat_state.runtime.upkeep import operations as engine
from chat_state.stores.codec import Unreadable
from chat_state.stores.database.clock import live
from chat_state.stores.records import AWAITS_SUBSCRIPTION

_STATUSES = {
    "waiting": (_("waiting"), ["waiting", AWAITS_SUBSCRIPTION, "merged"]),
    "running": (_("running"), ["running"]),
    "failed": (_("failed"), ["failed"]),
    "pending": (_("pending timer"), ["pending"]),
}


def is_put_off(turn: Any) -> bool:
    """Whether it waits for its next attempt, or for the rest of its burst."""
    return bool(turn.status == "waiting" and turn.ready_at and turn.ready_at > turn.now)


def status_of(turn: Any) -> str:
    """A badge, and under it when the turn failed or will run."""
    label, tone = (
        turn.get_status_display(),
        {"running": "good", "failed": "bad"}.get(turn.status, ""),
    )
    if turn.status == "running" and turn.lease_until <= turn.now:
        label, tone = gettext("stalled"), "bad"
    elif turn.status in ("merged", AWAITS_SUBSCRIPTION):
        label = gettext("in a burst") if turn.status == "merged" else gettext("follow-up")
    return display.with_note(display.badge(label, tone), _when(turn))


def _when(turn: Any) -> str:
    if turn.status == "failed":
        return display.moment(turn.failed_at)
    if turn.status == "pending" and turn.ready_at <= turn.now:
        return gettext("due for %s") % display.between(turn.ready_at, turn.now)
    if turn.status == "pending":
        return gettext("fires in %s") % display.between(turn.now, turn.ready_at)
    if turn.parked_from:
        return what_it_awaits(turn)
    if is_put_off(turn):
        form = gettext("next attempt in %s") if turn.attempt else gettext("burst ends in %s")
        return form % display.between(turn.now, turn.ready_at)
    return gettext("for %s") % display.between(
        turn.started_at if turn.status == "running" else turn.queued_at, turn.now
    )


def what_it_awaits(turn: Any) -> str:
    """Of a turn that is in a line."""
    scope = conversation_of(turn).in_scope
    if turn.line in map(scope.suspects_line, range(GROUPS)):
        return gettext("waits for other turns that have lost two workers")
    if turn.line != scope.outage_line(turn.service):
        return gettext("waits for its tenant's cap")
    if turn.service:
        return gettext("waits for an outage of %s") % str(turn.service)
    return gettext("waits for an outage")


def event_of(turn: Any, limit: int = display.LINE) -> str:
    """Its event, and under it its burst and its last error."""
    earlier = len(turn.merged.split())
    notes = [gettext("A burst of %d.") % (earlier + 1)] * bool(earlier)
    notes.append(_exception(content(turn, "error")))
    return display.with_note(
        display.event(content(turn, "payload"), limit), display.text(" ".join(notes), 100)
    )


def _exception(error: str) -> str:
    """The last exception, with the first line of its message."""
    if isinstance(error, Unreadable):
        return ""
    lines = error.rpartition("Traceback (most recent call last):")[2].splitlines()
    return next((line for line in lines if line[:1].strip()), "")


CANCEL = Operation(
    name="cancel",
    label=_("Cancel"),
    permission="discard_turn",
    warning=_("The timer is deleted, and its handler will not run."),
    rows=lambda: Turn.objects.using(where.database()),
    describe=describe,
    perform=lambda t: engine.cancel_timer(where.turns_of(t.prefix), conversation_of(t), t.id),
    applies=lambda turn: (turn.status, turn.kind) == ("pending", "timer"),
    only_for=_("Only a pending timer can be cancelled."),
    version=lambda turn: f"{turn.queued_at.timestamp():.3f}",
)


class StatusFilter(admin.SimpleListFilter):
    title = _("status")
    parameter_name = "status"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [(name, label) for name, (label, _) in _STATUSES.items()]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        _, wanted = _STATUSES.get(self.value() or "", ("", []))
        return queryset.filter(status__in=wanted) if self.value() else queryset


class ConversationFilter(InputFilter):
    title = _("conversation")
    parameter_name = "conversation"

    def narrow(self, request: HttpRequest, rows: QuerySet[Any], value: str) -> QuerySet[Any]:
        return rows.filter(_in_conversation(value))


def _in_conversation(key: str) -> Q:
    return Q(
        conversation_ref__in=[each.scope.conversation(key).id for each in where.channels_here()]
    )


@admin.register(Turn)
class TurnAdmin(ConversationColumn, FailuresAdmin):
    """Failed turns come first, and each status is in the order of arrival."""

    list_display = ("event", "status_", "conversation_")
    fields = (
        *("id", "status_", "conversation_", "user", "message", "arrived"),
        *("attempt", "deaths", "holder", "traceback"),
    )
    list_filter = (StatusFilter, ChannelFilter, ConversationFilter)
    search_fields = ("conversation", "error")
    search_help_text = _("Words from an error or a conversation's key, or a turn's id.")
    ordering = ("status", "arrival", "id")
    sortable_by = ()
    operations = (RETRY, RETRY_FRESH, DISCARD, CANCEL)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return super().get_queryset(request).filter(live()).exclude(status="backup")

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        """Timers have no error, and there may be millions, so only a whole key finds them."""
        if search_term and request.GET.get("status") != "pending":
            others = [
                status
                for name, (_, all_) in _STATUSES.items()
                if name != "pending"
                for status in all_
            ]
            queryset = queryset.filter(Q(status__in=others) | _in_conversation(search_term.strip()))
        return super().get_search_results(request, queryset, search_term)

    @admin.display(description=_("event"))
    def event(self, turn: Any) -> str:
        return event_of(turn, 60)

    @admin.display(description=_("event"))
    def message(self, turn: Any) -> str:
        return event_of(turn, display.PAGE)

    @admin.display(description=_("status"))
    def status_(self, turn: Any) -> str:
        return status_of(turn)

    @admin.display(description=_("user"))
    def user(self, turn: Any) -> str:
        payload = content(turn, "payload")
        user_id = None if isinstance(payload, Unreadable) else events.for_listing(payload).user_id
        return display.user_link(self.admin_site, turn.request, user_id)

    @admin.display(description=_("arrived"))
    def arrived(self, turn: Any) -> str:
        return display.moment(turn.arrived_at or turn.queued_at)

    @admin.display(description=_("holder"))
    def holder(self, turn: Any) -> str:
        return display.holder(turn.owner or "-")

    @admin.display(description=_("last error"))
    def traceback(self, turn: Any) -> str:
        return display.block(content(turn, "error")) if turn.error else "-"

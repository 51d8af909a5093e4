"""Finding transcript entries quickly among millions."""

from datetime import date, datetime, time, timedelta
from typing import Any

from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import F, Q, QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from chat_state.admin import where
from chat_state.admin.filters import ChannelFilter, InputFilter
from chat_state.exceptions import InvalidValue
from chat_state.models import TranscriptEntry
from chat_state.runtime.events.fields import label
from chat_state.stores.database.clock import after, live
from chat_state.stores.records import Scope


def visible() -> Q:
    """Within its own retention, and within its channel's current one."""
    condition = live()
    for channel in where.channels_here():
        if retention := channel.config.rules.retention:
            condition &= ~Q(scope=channel.scope.id, created_at__lte=after(-retention))
    return condition


def newest_first(request: HttpRequest) -> list[Any]:
    """Spelled so that a filter's own index is used, not a walk back through every newer row."""
    if any(request.GET.get(name) for name in ("user", "conversation", "date")):
        return [(F("id") + 0).desc()]
    return ["-created_at"] if request.GET.get("channel") else ["-id"]


def scopes(request: HttpRequest) -> dict[Scope, str]:
    """Every channel that has entries, removed ones too, with its key prefix.

    It hops along an index, one query for each, where ``DISTINCT`` would read the whole table.
    """
    if "chat_state_scopes" not in vars(request):
        rows = TranscriptEntry.objects.using(where.database()).order_by("scope")
        found, last = {}, ""
        while row := rows.filter(scope__gt=last).values_list("scope", "channel", "prefix").first():
            last, channel, prefix = row
            found[Scope(last, channel)] = prefix
        vars(request)["chat_state_scopes"] = found
    return dict(vars(request)["chat_state_scopes"])


def ids_meant_by(actor: str) -> list[str]:
    """The user ids of an actor that was typed without its platform."""
    rows = TranscriptEntry.objects.using(where.database()).order_by("platform")
    platforms, last = {"slack", "telegram", "web"}, ""
    while last := rows.filter(platform__gt=last).values_list("platform", flat=True).first() or "":
        platforms.add(last)
    return [f"{platform}:{actor.strip()}" for platform in sorted(platforms)] + [actor.strip()]


def of_user(request: HttpRequest, *ids: str) -> Q:
    return Q(user_ref__in=[scope.user_ref(id_) for scope in scopes(request) for id_ in ids])


def in_conversation(request: HttpRequest, key: str) -> Q:
    return Q(conversation_ref__in=[scope.conversation(key).id for scope in scopes(request)])


class UserFilter(InputFilter):
    title = _("user")
    parameter_name = "user"

    def narrow(self, request: HttpRequest, rows: QuerySet[Any], value: str) -> QuerySet[Any]:
        return rows.filter(of_user(request, *ids_meant_by(value)))


class ConversationFilter(InputFilter):
    title = _("conversation")
    parameter_name = "conversation"

    def narrow(self, request: HttpRequest, rows: QuerySet[Any], value: str) -> QuerySet[Any]:
        return rows.filter(in_conversation(request, value))


class ScopeFilter(ChannelFilter):
    """By channel, removed ones included."""

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        stored = {(scope.channel, scope.channel) for scope in scopes(request)}
        return sorted(stored.union(super().lookups(request, model_admin)))

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        ids = [scope.id for scope in scopes(request) if scope.channel == self.value()]
        return queryset.filter(scope__in=ids) if self.value() else queryset


class PlatformFilter(InputFilter):
    title = _("platform")
    parameter_name = "platform"

    def narrow(self, request: HttpRequest, rows: QuerySet[Any], value: str) -> QuerySet[Any]:
        try:
            return rows.filter(**{self.parameter_name: label(value, self.parameter_name)})
        except InvalidValue:
            return rows.none()


class RoleFilter(PlatformFilter):
    title = _("role")
    parameter_name = "role"


class DayFilter(InputFilter):
    title = _("date")
    parameter_name = "date"
    input_type = "date"

    def narrow(self, request: HttpRequest, rows: QuerySet[Any], value: str) -> QuerySet[Any]:
        # Naming every scope lets the index on (scope, created_at) serve the range.
        rows = rows.filter(scope__in=[scope.id for scope in scopes(request)])
        try:
            start = datetime.combine(date.fromisoformat(value), time())
            start = start.replace(tzinfo=timezone.get_current_timezone())
            return rows.filter(created_at__gte=start, created_at__lt=start + timedelta(days=1))
        except (ValueError, OverflowError) as error:
            raise IncorrectLookupParameters(error) from error


FILTERS = (UserFilter, ConversationFilter, ScopeFilter, PlatformFilter, RoleFilter, DayFilter)

"""The list of transcript entries, and the page of one."""

from typing import Any

from django.contrib import admin, messages
from django.db.models import F, Q, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display, entries
from chat_state.admin.columns import ConversationColumn
from chat_state.admin.stored import content
from chat_state.admin.users import UsersAdmin
from chat_state.models import TranscriptEntry

# To look for an id in all text would make the commonest search the slowest.
_TEXT_BESIDE_AN_ID, _MATCHES_BESIDE_AN_ID = 50_000, 900


@admin.register(TranscriptEntry)
class TranscriptAdmin(ConversationColumn, UsersAdmin):
    list_display = ("excerpt", "user", "conversation_")
    fields = ("time", "user", "role", "whole", "data_", "conversation_", "platform", "time_left")
    list_filter = entries.FILTERS
    search_fields = ("text",)
    search_help_text = _("A user id, a conversation, or words from the text.")
    sortable_by = ()

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return super().get_queryset(request).filter(entries.visible())

    def get_ordering(self, request: HttpRequest) -> list[Any]:
        return entries.newest_first(request)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        if not (term := search_term.strip()):
            return queryset, False
        named = entries.of_user(request, term, *entries.ids_meant_by(term))
        named |= entries.in_conversation(request, term)
        table = self.get_queryset(request).order_by()
        if not table.filter(named).order_by((F("id") + 0).desc()).values("id")[:1]:
            return super().get_search_results(request, queryset, term)
        ids = table.order_by("-id").values_list("id", flat=True)
        if (oldest := ids[0] - _TEXT_BESIDE_AN_ID) > 0:
            note = gettext("That is an id, so text was searched only in the newest %s entries.")
            self.message_user(request, note % f"{_TEXT_BESIDE_AN_ID:,}", messages.INFO)
        said = ids.filter(self.matching(request, term, ["text"]), id__gt=oldest)[
            :_MATCHES_BESIDE_AN_ID
        ]
        return queryset.filter(named | Q(id__in=list(said))).order_by((F("id") + 0).desc()), False

    @admin.display(description=_("time"))
    def time(self, entry: Any) -> str:
        return display.moment(entry.created_at)

    @admin.display(description=_("user"))
    def user(self, entry: Any) -> str:
        return display.user_link(self.admin_site, entry.request, entry.user_id)

    @admin.display(description=_("text"))
    def excerpt(self, entry: Any) -> str:
        note = f"{entry.role} \xb7 {entry.platform} \xb7 {self.time(entry)}"
        return display.with_note(display.text(content(entry, "text") or gettext("(no text)")), note)

    @admin.display(description=_("text"))
    def whole(self, entry: Any) -> str:
        return display.block(content(entry, "text"))

    @admin.display(description=_("data"))
    def data_(self, entry: Any) -> str:
        return display.stored_json(content(entry, "data")) if entry.data else "-"

    @admin.display(description=_("time left"))
    def time_left(self, entry: Any) -> str:
        return display.time_left(entry.expires_at, entry.now)

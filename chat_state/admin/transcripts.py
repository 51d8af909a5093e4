from collections import Counter
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import (
    Http404,
    HttpRequest,
    HttpResponse,
    HttpResponseRedirect,
    StreamingHttpResponse,
)
from django.http.response import HttpResponseBase
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_POST

from chat_state.admin import display, entries, where
from chat_state.admin.base import ReadOnlyAdmin
from chat_state.admin.columns import ConversationColumn
from chat_state.admin.operations import audit
from chat_state.models import TranscriptEntry
from chat_state.runtime.user_data import UserData, stream_export
from chat_state.stores.arguments import MAX_KEY_LENGTH


def _user(request: HttpRequest) -> str:
    user_id = request.GET.get("user", "")
    if not 0 < len(user_id) <= MAX_KEY_LENGTH:
        raise Http404(gettext("No user was named."))
    return user_id


def _by_channel(request: HttpRequest) -> list[UserData]:
    """Every channel of the project, on any store, and removed ones that left entries here."""
    current = where.channels_here() + where.channels_elsewhere()
    removed = entries.scopes(request).items()
    return [UserData.in_channel(channel.setup, _user(request)) for channel in current] + [
        UserData.left_by(where.store_of(prefix), scope.channel, _user(request))
        for scope, prefix in removed
        if where.channel_of(scope.id) is None
    ]


@admin.register(TranscriptEntry)
class TranscriptAdmin(ConversationColumn, ReadOnlyAdmin):
    """Entries, a user's history as a chat, and export and erasure."""

    list_display = ("time", "user", "excerpt", "conversation_")
    fields = ("time", "user", "role", "whole", "conversation_", "platform", "time_left")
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
        for matches in (entries.of_user, entries.in_conversation) if search_term else ():
            if (rows := queryset.filter(matches(request, search_term.strip()))).exists():
                return rows, False
        return super().get_search_results(request, queryset, search_term)

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("chat", self._chat),
            self.route("export", require_POST(self._export), "export_user"),
            self.route("erase", self._erase, "erase_user"),
            *super().get_urls(),
        ]

    def _chat(self, request: HttpRequest) -> HttpResponse:
        user_id, before = _user(request), request.GET.get("before", "")
        rows = self.get_queryset(request).filter(entries.of_user(request, user_id))
        if before.isdecimal() and len(before) < 19:
            rows = rows.filter(id__lt=int(before))
        found = list(rows[: self.list_per_page + 1])
        shown = found[: self.list_per_page]
        return self.page(
            request,
            "chat",
            title=gettext("History"),
            user_id=display.text(user_id, 400),
            entries=[
                (row, display.text(row.text, display.PAGE), self.time(row), self.conversation_(row))
                for row in reversed(shown)
            ],
            older=len(found) > len(shown) and self.url("chat", user=user_id, before=shown[-1].id),
            newest=before and self.url("chat", user=user_id),
            export=self.may(request, "export_user") and self.url("export", user=user_id),
            erase=self.may(request, "erase_user") and self.url("erase", user=user_id),
        )

    def _export(self, request: HttpRequest) -> HttpResponseBase:
        pieces = stream_export(_user(request), _by_channel(request))
        audit(request, TranscriptEntry, None, gettext("a user's chat data"), gettext("Export"))
        headers = {"Content-Disposition": 'attachment; filename="chat-user.json"'}
        return StreamingHttpResponse(pieces, content_type="application/json", headers=headers)

    def _erase(self, request: HttpRequest) -> HttpResponse:
        user_id = _user(request)
        if request.method != "POST":
            return self.page(
                request,
                "confirm",
                title=gettext("Erase"),
                warning=gettext(
                    "This user's transcripts, stored turns and actions are deleted for good, in "
                    "every channel. Thread state belongs to the conversation, and stays."
                ),
                lines=[display.text(user_id, 400)],
                action=self.url("erase", user=user_id),
                back=self.url("chat", user=user_id),
            )
        counts = Counter({"transcripts": 0, "turns": 0, "actions": 0})
        for data in _by_channel(request):
            counts.update(data.erase())
        done = gettext("Erased. Entries: %(transcripts)d, turns: %(turns)d, actions: %(actions)d.")
        audit(request, TranscriptEntry, None, gettext("a user's chat data"), done % counts)
        self.message_user(request, done % counts)
        return HttpResponseRedirect(self.url("changelist"))

    @admin.display(description=_("time"))
    def time(self, entry: Any) -> str | None:
        return display.moment(entry.created_at)

    @admin.display(description=_("user"))
    def user(self, entry: Any) -> str:
        url = self.url("chat", user=entry.user_id.encode(errors="backslashreplace"))
        return format_html('<a href="{}">{}</a>', url, display.text(entry.user_id, 60))

    @admin.display(description=_("text"))
    def excerpt(self, entry: Any) -> str:
        return display.with_note(display.text(entry.text), f"{entry.role} \xb7 {entry.platform}")

    @admin.display(description=_("text"))
    def whole(self, entry: Any) -> str:
        return display.block(entry.text)

    @admin.display(description=_("time left"))
    def time_left(self, entry: Any) -> str:
        return display.time_left(entry.expires_at, entry.now)

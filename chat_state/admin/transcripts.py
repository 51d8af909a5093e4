"""The list of transcript entries, and the page of one."""

from collections.abc import Iterable
from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display
from chat_state.admin.entries import EntryRow, EntrySearch, is_visible
from chat_state.admin.lists import CHANNEL, CONVERSATION, Filter, RowPagesAdmin
from chat_state.admin.search import Search, find
from chat_state.admin.users import UsersAdmin
from chat_state.models import TranscriptEntry
from chat_state.stores.ids import is_entry_id
from chat_state.stores.kinds import ENTRY


@admin.register(TranscriptEntry)
class TranscriptAdmin(UsersAdmin, RowPagesAdmin):
    headings = (_("text"), _("user"), _("conversation"))
    filters = (
        Filter("user", _("user")),
        CONVERSATION,
        CHANNEL,
        Filter("platform", _("platform")),
        Filter("role", _("role")),
        Filter("date", _("date"), input_type="date"),
    )
    search_hint = _("A user id, a conversation, or words from the text")

    def rows(self, search: Search) -> Iterable[EntryRow]:
        return EntrySearch(search)

    def cells(self, request: HttpRequest, rows: list[Any]) -> Iterable[list[object]]:
        for entry in (row.record for row in rows):
            text = self.row_link(entry.id, display.text(entry.text or gettext("(no text)")))
            note = f"{entry.role} \xb7 {entry.platform} \xb7 {display.moment(entry.created_at)}"
            yield [
                display.with_note(text, note),
                display.user_link(self.admin_site, request, entry.user_id),
                self.conversation_cell(request, entry.conversation),
            ]

    def row_page(self, request: HttpRequest, id_: str) -> HttpResponse | None:
        found = find(request, ENTRY, [id_]) if is_entry_id(id_) else []
        if not (row := next(filter(is_visible, found), None)):
            return None
        entry = row.record
        fields = {
            gettext("time"): display.moment(entry.created_at),
            gettext("user"): display.user_link(self.admin_site, request, entry.user_id),
            gettext("role"): entry.role,
            gettext("text"): display.block(entry.text),
            gettext("data"): display.stored_json(entry.data) if entry.data else "-",
            gettext("conversation"): self.conversation_cell(request, entry.conversation),
            gettext("platform"): entry.platform,
            gettext("time left"): display.time_left(entry.expires_at, row.now),
        }
        return self.details(request, fields)

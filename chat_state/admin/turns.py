"""The list of unfinished and failed turns and timers, and the page of one."""

from collections.abc import Iterable
from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from chat_state import models
from chat_state.admin import display, turn_rows
from chat_state.admin.failures import DISCARD, RETRY, RETRY_FRESH, FailuresAdmin
from chat_state.admin.lists import CHANNEL, CONVERSATION, Filter, RowPagesAdmin
from chat_state.admin.operations import Operation
from chat_state.admin.search import Search
from chat_state.admin.turn_rows import TurnRow, find_turns
from chat_state.runtime import events
from chat_state.runtime.upkeep import operations as engine
from chat_state.stores.codec import Unreadable
from chat_state.stores.ids import is_digest
from chat_state.stores.records import AWAITS_SUBSCRIPTION

_STATUSES = {
    "failed": (_("failed"), ["failed"]),
    "running": (_("running"), ["running"]),
    "waiting": (_("waiting"), ["waiting", AWAITS_SUBSCRIPTION, "merged"]),
    "pending": (_("pending timer"), ["pending"]),
}

CANCEL = Operation(
    name="cancel",
    label=_("Cancel"),
    permission="discard_turn",
    warning=_("The timer is deleted, and its handler will not run."),
    find=find_turns,
    describe=turn_rows.describe,
    perform=lambda row: engine.cancel_timer(
        row.source.storage.turns, row.record.conversation, row.record.id
    ),
    applies=lambda row: (row.record.status, row.record.kind) == ("pending", "timer"),
    only_for=_("Only a pending timer can be cancelled."),
    version=lambda row: f"{row.record.queued_at:.3f}",
)


@admin.register(models.Turn)
class TurnAdmin(RowPagesAdmin, FailuresAdmin):
    headings = (_("event"), _("status"), _("conversation"), "")
    filters = (
        Filter("status", _("status"), {name: each[0] for name, each in _STATUSES.items()}),
        CHANNEL,
        CONVERSATION,
    )
    search_hint = _("Words from an error or a conversation's key, or a turn's id")
    operations = (RETRY, RETRY_FRESH, DISCARD, CANCEL)

    def rows(self, search: Search, only: str = "") -> Iterable[TurnRow]:
        names = [
            name for name in _STATUSES if search["status"] in ("", name) and only in ("", name)
        ]
        statuses = [status for name in names for status in _STATUSES[name][1]]
        if is_digest(search.term) and (found := find_turns(search.request, [search.term])):
            return [row for row in found if row.record.status in statuses]
        return turn_rows.with_status(search, statuses)

    def failed(self, search: Search) -> Iterable[TurnRow]:
        return self.rows(search, only="failed")

    def cells(self, request: HttpRequest, rows: list[Any]) -> Iterable[list[object]]:
        payloads = turn_rows.payloads_of(rows)
        for row in rows:
            turn = row.record
            event = self.row_link(turn.id, display.event(payloads[turn.id], 60))
            event = format_html("{} {}", self.checkbox(request, row), event)
            yield [
                display.with_note(event, turn_rows.note_on(turn)),
                turn_rows.status_of(row),
                self.conversation_cell(request, turn.conversation),
                self.links(request, row, request.get_full_path()),
            ]

    def row_page(self, request: HttpRequest, id_: str) -> HttpResponse | None:
        if not (is_digest(id_) and (rows := find_turns(request, [id_]))):
            return None
        turn, payload = rows[0].record, turn_rows.payloads_of(rows)[id_]
        is_readable = payload and not isinstance(payload, Unreadable)
        user_id = events.for_listing(payload).user_id if is_readable else None
        event = display.event(payload, display.PAGE)
        fields = {
            gettext("id"): turn.id,
            gettext("status"): turn_rows.status_of(rows[0]),
            gettext("conversation"): self.conversation_cell(request, turn.conversation),
            gettext("user"): display.user_link(self.admin_site, request, user_id),
            gettext("event"): display.with_note(event, turn_rows.note_on(turn)),
            gettext("arrived"): display.moment(turn.arrival),
            gettext("attempts"): turn.attempt,
            gettext("workers lost"): turn.deaths,
            gettext("holder"): display.holder(turn.owner or "-"),
            gettext("last error"): display.block(turn.error) if turn.error else "-",
        }
        return self.details(request, fields, self.links(request, rows[0], self.url("changelist")))

"""Live callbacks and approvals, never with their tokens."""

import json
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from chat_state.admin import display
from chat_state.admin.lists import CHANNEL, Filter, RowPagesAdmin
from chat_state.admin.operations import OperableAdmin, Operation
from chat_state.admin.search import Row, Search, find, merged, without_repeats
from chat_state.contrib.agents.approvals import calls_asked_about
from chat_state.models import Action
from chat_state.runtime.events.terms import Terms
from chat_state.runtime.upkeep import operations as engine
from chat_state.stores.backend import NOW
from chat_state.stores.codec import Unreadable
from chat_state.stores.ids import is_digest
from chat_state.stores.kinds import ACTION
from chat_state.stores.records import StoredAction

ActionRow = Row[StoredAction]


def _find(request: HttpRequest, ids: list[str]) -> list[ActionRow]:
    return [row for row in find(request, ACTION, ids) if row.record.expires_at > row.now]


def _terms_of(action: StoredAction) -> Terms | None:
    """The action's terms. None if they are damaged, or if no key opens them."""
    return None if isinstance(action.terms, Unreadable) else Terms.unpack(action.terms)


def _about(request: HttpRequest, action: StoredAction) -> str:
    """The calls that an agent asks about, or else its data, for those who may read that."""
    if not display.may_read_text(request):
        return ""
    if (terms := _terms_of(action)) is None:
        return str(display.UNREADABLE)
    return ", ".join(calls_asked_about(terms.data)) or json.dumps(terms.data, ensure_ascii=False)


def _describe(request: HttpRequest, row: ActionRow) -> str:
    action = row.record
    names = map(display.text, (action.conversation.key, action.name, _about(request, action)))
    return format_html(
        "{}: {} {} ({}, {})", *names, action.id[:6], display.moment(action.created_at)
    )


def _status(action: StoredAction) -> str:
    if action.decided_at is None:
        return display.badge(gettext("pending"), "")
    terms = _terms_of(action)
    unchosen = gettext("superseded") if terms and terms.superseded else gettext("timed out")
    choice = display.badge(display.text(action.choice or unchosen), "plain")
    return display.with_note(choice, display.text(action.decided_by))


def _created(row: ActionRow) -> str:
    left = gettext("expires in %s") % display.time_left(row.record.expires_at, row.now)
    return display.with_note(display.moment(row.record.created_at), left)


def _allowed(terms: Terms | None) -> str:
    if terms and terms.allowed is None:
        return gettext("anyone")
    if terms and terms.is_for_staff:
        return gettext("staff")
    return display.text(", ".join((terms and terms.allowed) or ()), display.PAGE)


@admin.register(Action)
class ActionAdmin(RowPagesAdmin, OperableAdmin):
    headings = (_("name"), _("status"), _("conversation"), _("created"), "")
    filters = (
        Filter("status", _("status"), {"pending": _("pending"), "decided": _("decided")}),
        CHANNEL,
    )
    search_hint = _("Words from a name or a conversation's key, or who decided")
    operations = (
        Operation(
            name="revoke",
            label=_("Revoke"),
            permission="revoke_action",
            warning=_("Its buttons will answer that they have expired."),
            find=_find,
            describe=_describe,
            perform=lambda row: engine.revoke(
                row.source.storage.turns, row.record.conversation, row.record.id
            ),
            applies=lambda row: row.record.decided_at is None,
            only_for=_("Only an undecided action can be revoked."),
        ),
    )

    def rows(self, search: Search) -> Iterable[ActionRow]:
        """The live actions that match the search. Those that expire last come first."""

        def keep(row: ActionRow) -> bool:
            action = row.record
            status = "pending" if action.decided_at is None else "decided"
            texts = action.name, action.conversation.key, action.decided_by
            is_live = action.expires_at > row.now
            return is_live and search["status"] in ("", status) and search.matches(*texts)

        if is_digest(search.term) and (found := _find(search.request, [search.term])):
            return found
        own = search.in_conversation(search.term, ACTION, keep)
        scans = (
            search.scan(store, ACTION["expiry"], (), keep, start=NOW, descending=True)
            for store in dict.fromkeys(source.store for source in search.sources)
        )
        own.sort(key=lambda row: -row.record.expires_at)
        return without_repeats(own, merged(scans, attrgetter("expires_at"), descending=True))

    def cells(self, request: HttpRequest, rows: list[Any]) -> Iterable[list[object]]:
        for row in rows:
            action = row.record
            about = display.text(f"{action.id[:6]} {_about(request, action)}", 80)
            yield [
                display.with_note(self.row_link(action.id, display.text(action.name)), about),
                _status(action),
                self.conversation_cell(request, action.conversation),
                _created(row),
                self.links(request, row, request.get_full_path()),
            ]

    def row_page(self, request: HttpRequest, id_: str) -> HttpResponse | None:
        if not (is_digest(id_) and (rows := _find(request, [id_]))):
            return None
        action = rows[0].record
        terms = _terms_of(action)
        fields = {
            gettext("name"): display.text(action.name),
            gettext("status"): _status(action),
            gettext("conversation"): self.conversation_cell(request, action.conversation),
            gettext("created"): _created(rows[0]),
            gettext("user"): display.user_link(
                self.admin_site, request, terms.user_id if terms else None
            ),
            gettext("decided"): display.moment(action.decided_at),
            gettext("who may click"): _allowed(terms),
        }
        if display.may_read_text(request):
            fields[gettext("data")] = display.block(_about(request, action))
        return self.details(request, fields, self.links(request, rows[0], self.url("changelist")))

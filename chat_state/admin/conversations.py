"""The list of conversations, and one page with all that decides whether one gets an answer."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import Any

from django.contrib import admin
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.urls import URLPattern, reverse
from django.utils.html import format_html
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from chat_state import models
from chat_state.admin import diagnosis, display, history, turn_rows
from chat_state.admin.lists import CHANNEL, RowPagesAdmin
from chat_state.admin.locks import RELEASE_LEASE
from chat_state.admin.operations import OperableAdmin, audit
from chat_state.admin.search import Row, Search, merged
from chat_state.admin.sources import Source, sources_of
from chat_state.admin.turn_rows import TurnRow
from chat_state.runtime.upkeep import conversations
from chat_state.stores.backend import Get
from chat_state.stores.chat import upkeep
from chat_state.stores.ids import is_digest
from chat_state.stores.kinds import CHAT, HEAD, STATE, SUBSCRIPTION, TURN
from chat_state.stores.records import WEB, Conversation, EntryQuery
from chat_state.stores.schema import Index

_TURNS_SHOWN, _FAILING_SHOWN = 50, 10
Located = tuple[Source, Conversation]


def locate(request: HttpRequest, id_: str) -> Located | None:
    """The source and the conversation with this id. None if no store has anything of it."""
    sources = sources_of(request)
    found = _located(sources, lambda source: id_) if is_digest(id_) else []
    if not found and sources.outages:
        raise sources.outages[0]
    return found[0] if found else None


def _named(sources: Iterable[Source], key: str) -> list[Located]:
    return _located(sources, lambda source: source.scope.conversation(key).id)


def _located(sources: Iterable[Source], id_in: Callable[[Source], str]) -> list[Located]:
    found = (
        (each, upkeep.find_conversation(each.storage.backend, id_in(each))) for each in sources
    )
    return [(each, where) for each, where in found if where and where.scope == each.scope.id]


def _conversation_of(record: Any) -> Conversation:
    where: Conversation = getattr(record, "conversation", None) or record.where
    return where


def _distinct(search: Search, seen: set[str]) -> Callable[..., Iterator[Located]]:
    """A function that gives one index's conversations in each channel, except those ``seen``."""

    def keep(row: Row[Any]) -> bool:
        where = _conversation_of(row.record)
        is_gone = hasattr(row.record, "status") and not turn_rows.is_listed(row)
        if is_gone or where.id in seen or not search.matches(where.key):
            return False
        seen.add(where.id)
        return True

    def scan(index: Index, *group: str) -> Iterator[Located]:
        scans = (
            search.scan(each.store, index, (each.scope.id, *group), keep, descending=True)
            for each in search.sources
        )
        for row in merged(scans, attrgetter(index.order), descending=True):
            yield row.source, _conversation_of(row.record)

    return scan


@admin.register(models.Conversation)
class ConversationAdmin(RowPagesAdmin):
    template = "conversations"
    headings = (_("conversation"), _("channel"), _("unfinished turns"), _("waiting turns"))
    filters = (CHANNEL,)
    search_hint = _("Words from a key")

    def get_urls(self) -> list[URLPattern]:
        erase = self.route("erase", self._erase, "erase_conversation")
        return [self.route("open", self._open), erase, *super().get_urls()]

    def rows(self, search: Search) -> Iterable[Located]:
        named = _named(search.sources, search.term) if search.term else []
        scan = _distinct(search, {where.id for _source, where in named})
        busy = (scan(TURN["status"], status) for status in ("running", "waiting"))
        idle = map(scan, (CHAT["latest"], STATE["channel"], SUBSCRIPTION["channel"]))
        others = (scan(TURN["status"], status) for status in ("failed", "pending"))
        return chain(named, *busy, *idle, *others)

    def cells(self, request: HttpRequest, rows: list[Any]) -> Iterable[list[object]]:
        counts: dict[str, Any] = {}
        for source in {source for source, _where in rows}:
            ids = [where.id for each, where in rows if each == source]
            heads = source.storage.backend.find(Get(HEAD, ids, ("id", "unfinished", "waiting")))
            counts |= {head[0]: head[1:3] for head in heads}
        for _source, where in rows:
            unfinished, waiting = counts.get(where.id, (0, 0))
            yield [
                display.conversation_link(self.admin_site, request, where),
                display.text(where.channel),
                display.labelled(unfinished, gettext("unfinished")),
                display.labelled(waiting, gettext("waiting")),
            ]

    def context(self, search: Search, rows: list[Any]) -> dict[str, Any]:
        request, failed = search.request, _distinct(search, set())(TURN["status"], "failed")
        return {
            "channel_names": sorted({source.scope.channel for source in sources_of(request)}),
            "failing": [
                (display.conversation_link(self.admin_site, request, c), display.text(c.channel))
                for _, c in islice(failed, _FAILING_SHOWN)
            ],
            "all_failed": self._turn_list(request, status="failed"),
        }

    def row_page(self, request: HttpRequest, id_: str) -> HttpResponse | None:
        found = locate(request, id_)
        return self._show(request, *found) if found else None

    def _turn_list(self, request: HttpRequest, **query: Any) -> str:
        if not (self.admin_site.is_registered(models.Turn) and self.may(request, "view_turn")):
            return ""
        name = "admin:chat_state_turn_changelist"
        return reverse(name, query=query, current_app=self.admin_site.name)

    def _open(self, request: HttpRequest) -> HttpResponse:
        name, key = request.GET.get("channel", ""), request.GET.get("key", "").strip()
        sources = sources_of(request)
        found = _named(sources, key)
        for source, where in found:
            if where.channel == name:
                return self._show(request, source, where)
        if all(source.scope.channel != name for source in sources):
            sources.require_all()  # Its store may be away.
            raise Http404(gettext("There is no such channel."))
        elsewhere = [
            (display.conversation_link(self.admin_site, request, c), display.text(c.channel))
            for _, c in found
        ]
        names = {"key": display.text(key, 400), "channel": display.text(name)}
        return self.page(
            request, "unknown", title=gettext("Conversation"), found=elsewhere, **names
        )

    def _show(self, request: HttpRequest, source: Source, where: Conversation) -> HttpResponse:
        storage, readable = source.storage, display.may_read_text(request)
        snapshot, state = storage.turns.load(where), storage.threads.state(where)
        search = Search(request, QueryDict())
        turns = search.first(search.scan(source.store, TURN["conversation"], (where.id,), bool))
        failed = [r for r in turns if r.record.status == "failed" and turn_rows.is_listed(r)]
        failed.sort(key=lambda row: row.record.arrival)
        queue = storage.turns.unfinished(where, _TURNS_SHOWN)
        due = storage.turns.by_due_time(where, snapshot.head.unfinished + _TURNS_SHOWN)
        facts = diagnosis.Facts(
            channel=source.channel,
            queue=[Row(source, turn, snapshot.clock) for turn in queue],
            waiting=snapshot.head.waiting,
            timers=[Row(source, turn, snapshot.clock) for turn in due if turn.status == "pending"],
            failed=len(failed),
            has_open_actions=any(storage.actions.open_in(where)),
            subscribed=snapshot.subscribed,
            is_taken_over=bool(snapshot.head.staff_ref),
            state=state.value if state else None,
            is_web_chat=where.key.startswith(WEB),
        )
        last = max((row.record for row in failed), key=lambda t: t.failed_at or 0, default=None)
        own = {"conversation": where.key.encode(errors="backslashreplace")}
        own["channel"] = where.channel.encode(errors="backslashreplace")
        said = EntryQuery(source.scope, None, where, source.retention)
        has_history = request.user.has_perm("chat_state.view_transcriptentry")
        return self.page(
            request,
            "conversation",
            title=gettext("Conversation"),
            key=display.text(where.key, 400),
            channel=display.text(where.channel),
            reasons=diagnosis.reasons(facts),
            facts=facts,
            readable=readable,
            state=state and readable and display.stored_json(state.value),
            unfinished=snapshot.head.unfinished,
            queue=self._table(request, facts.queue),
            timers=self._table(request, facts.timers),
            failed=self._table(request, failed),
            all_failed=self._turn_list(request, status="failed", **own),
            error=last and readable and display.block(last.error),
            history=has_history
            and history.as_chat(self.admin_site, request, storage.backend, said),
            erase=self.may(request, "erase_conversation") and self.url("erase", ref=where.id),
        )

    def _table(self, request: HttpRequest, rows: list[TurnRow]) -> list[list[object]]:
        site, payloads = self.admin_site, turn_rows.payloads_of(rows[:_TURNS_SHOWN])

        def cells(row: TurnRow) -> list[object]:
            turn = row.record
            model, only = (models.Lock, [RELEASE_LEASE]) if turn.lease_until else (models.Turn, [])
            pages = site.is_registered(model) and site.get_model_admin(model)
            back = display.conversation_url(site.name, turn.conversation.id)
            lease = turn.lease_until and display.time_left(turn.lease_until, row.now)
            event = display.with_note(display.event(payloads[turn.id]), turn_rows.note_on(turn))
            return [
                event if display.may_read_text(request) else gettext("(hidden)"),
                turn_rows.status_of(row),
                display.labelled(turn.attempt, ngettext("attempt", "attempts", turn.attempt)),
                display.with_note(display.holder(turn.owner), lease or ""),
                pages.links(request, row, back, *only) if isinstance(pages, OperableAdmin) else "",
            ]

        return [*map(cells, rows[:_TURNS_SHOWN])]

    def _erase(self, request: HttpRequest) -> HttpResponse:
        if not (found := locate(request, request.GET.get("ref", ""))):
            return self.gone(request)
        source, where = found
        if request.method != "POST":
            return self.page(
                request,
                "confirm",
                title=gettext("Erase"),
                warning=gettext(
                    "This conversation's state, subscription, turns, timers and actions, and what "
                    "everyone said in it, are deleted for good."
                ),
                lines=[
                    format_html(
                        "{} ({})", display.text(where.key, 400), display.text(where.channel)
                    )
                ],
                action=self.url("erase", ref=where.id),
                back=display.conversation_url(self.admin_site.name, where.id),
            )
        if source.channel:
            counts = source.channel.erase_conversation(where.key)
        else:
            counts = conversations.erase(source.store, where)
        done = gettext(
            "Erased. States: %(states)d, subscriptions: %(subscriptions)d, turns: %(turns)d, "
            "timers: %(timers)d, actions: %(actions)d, entries: %(transcripts)d."
        )
        audit(request, models.Conversation, gettext("Erase: a conversation"), done % counts)
        self.message_user(request, done % counts)
        return HttpResponseRedirect(self.url("changelist"))

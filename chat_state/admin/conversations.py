"""One page with all that decides whether a conversation gets an answer."""

from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, reverse
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from chat_state import models
from chat_state.admin import display, history, silence, where
from chat_state.admin.base import ReadOnlyAdmin, having_words
from chat_state.admin.filters import ChannelFilter
from chat_state.admin.operations import OperableAdmin, audit
from chat_state.admin.stored import content
from chat_state.admin.turns import event_of, status_of
from chat_state.runtime.upkeep import conversations
from chat_state.stores.database.clock import Now, live
from chat_state.stores.ids import is_digest
from chat_state.stores.records import WEB, Conversation, EntryQuery, Scope

_TURNS_SHOWN = 50
_FAILING_SHOWN, _FAILURES_READ = 10, 1000
# An idle conversation has no head, so any row of it may have to say what it is called.
_NAMED_BY: list[tuple[Any, str, str]] = [
    (models.Conversation, "id", "key"),
    (models.Subscription, "id", "key"),
    (models.ThreadState, "id", "key"),
    (models.Chat, "id", "key"),
    (models.Turn, "conversation_ref", "conversation"),
    (models.Action, "conversation_ref", "conversation"),
    (models.TranscriptEntry, "conversation_ref", "conversation"),
]


def _rows(model: Any, **which: Any) -> Any:
    return model.objects.using(where.database()).filter(**which)


def find_conversation(ref: str) -> tuple[Conversation, str] | None:
    """With its key prefix."""
    for model, ref_column, key_column in _NAMED_BY if is_digest(ref) else ():
        names = _rows(model, **{ref_column: ref}).values_list("prefix", "channel", key_column)
        for prefix, channel, key in names[:1]:
            return Scope.of(prefix, channel).conversation(key), prefix
    return None


def _stored(ref: str) -> tuple[Conversation, str]:
    if found := find_conversation(ref):
        return found
    raise Http404(gettext("Nothing is stored for this conversation."))


@admin.register(models.Conversation)
class ConversationAdmin(ReadOnlyAdmin):
    change_list_template = "admin/chat_state/conversations.html"
    list_display = ("conversation", "channel_", "unfinished_", "waiting_")
    list_display_links = None
    list_filter = (ChannelFilter,)
    search_fields = ("key",)
    ordering = ("-unfinished", "-expires_at")

    @admin.display(description=_("conversation"))
    def conversation(self, head: Any) -> str:
        return display.conversation_link(self.admin_site, head.request, head.id, head.key)

    @admin.display(description=_("channel"))
    def channel_(self, head: Any) -> str:
        return display.text(head.channel)

    @admin.display(description=_("unfinished turns"), ordering="unfinished")
    def unfinished_(self, head: Any) -> str:
        return display.labelled(head.unfinished, gettext("unfinished"))

    @admin.display(description=_("waiting turns"), ordering="waiting")
    def waiting_(self, head: Any) -> str:
        return display.labelled(head.waiting, gettext("waiting"))

    def get_urls(self) -> list[URLPattern]:
        erase = self.route("erase", self._erase, "erase_conversation")
        return [self.route("open", self._open), erase, *super().get_urls()]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        names = [channel.name for channel in where.channels_here()]
        return super().changelist_view(request, {"channel_names": names, **self._failing(request)})

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        if not self.has_view_permission(request) or request.method == "POST":
            raise PermissionDenied
        return self._show(request, *_stored(object_id))

    def _failing(self, request: HttpRequest) -> dict[str, Any]:
        """A conversation whose turns have all failed is idle, and so drops out of the list."""
        failed = _rows(models.Turn, status="failed").filter(live()).order_by("-arrival")
        failed = failed.filter(having_words(request.GET.get("q", ""), ["conversation"]))
        if channel := request.GET.get("channel"):
            failed = failed.filter(channel=channel)
        found = dict.fromkeys(
            failed.values_list("conversation_ref", "conversation", "channel")[:_FAILURES_READ]
        )
        failing = [
            (display.conversation_link(self.admin_site, request, ref, key), display.text(name))
            for ref, key, name in list(found)[:_FAILING_SHOWN]
        ]
        return {"failing": failing, "all_failed": self._turn_list(request, status="failed")}

    def _turn_list(self, request: HttpRequest, **query: Any) -> str:
        if not (self.admin_site.is_registered(models.Turn) and self.may(request, "view_turn")):
            return ""
        name = "admin:chat_state_turn_changelist"
        return reverse(name, query=query, current_app=self.admin_site.name)

    def _open(self, request: HttpRequest) -> HttpResponse:
        name, key = request.GET.get("channel", ""), request.GET.get("key", "").strip()
        by_channel = {each.name: each.scope.conversation(key) for each in where.channels_here()}
        if name not in by_channel:
            raise Http404(gettext("No such channel is in this database."))
        if found := find_conversation(by_channel[name].id):
            return self._show(request, *found)
        elsewhere = [
            (display.conversation_link(self.admin_site, request, each.id, key), display.text(other))
            for other, each in by_channel.items()
            if find_conversation(each.id)
        ]
        names = {"key": display.text(key, 400), "channel": display.text(name)}
        return self.page(
            request, "unknown", title=gettext("Conversation"), found=elsewhere, **names
        )

    def _show(self, request: HttpRequest, conversation: Conversation, prefix: str) -> HttpResponse:
        ref, readable = conversation.id, display.may_read_text(request)
        turns = _rows(models.Turn, conversation_ref=ref).filter(live()).annotate(now=Now())
        failed = turns.filter(status="failed").order_by("arrival")
        head, state = (_rows(m, id=ref).first() for m in (models.Conversation, models.ThreadState))
        actions = _rows(models.Action, conversation_ref=ref, decided_at=None, expires_at__gt=Now())
        facts = silence.Facts(
            channel=where.channel_of(conversation.scope),
            queue=list(turns.exclude(position=None).order_by("position")[:_TURNS_SHOWN]),
            waiting=head.waiting if head else 0,
            timers=list(turns.filter(status="pending").order_by("due_at")[:_TURNS_SHOWN]),
            failed=failed.count(),
            open_actions=actions.count(),
            subscribed=_rows(models.Subscription, id=ref).exists(),
            state=state and content(state, "value"),
            is_web_chat=conversation.key.startswith(WEB),
        )
        last = failed.order_by("-failed_at").first()
        own = {"conversation": conversation.key.encode(errors="backslashreplace")}
        own["channel"] = conversation.channel.encode(errors="backslashreplace")
        retention = facts.channel.config.rules.retention if facts.channel else None
        said = EntryQuery(conversation.in_scope, None, conversation, retention)
        backend = where.store_of(prefix).storage.backend
        has_history = request.user.has_perm("chat_state.view_transcriptentry")
        return self.page(
            request,
            "conversation",
            title=gettext("Conversation"),
            key=display.text(conversation.key, 400),
            channel=display.text(conversation.channel),
            reasons=silence.reasons(facts),
            facts=facts,
            readable=readable,
            state=state and readable and display.stored_json(content(state, "value")),
            unfinished=head.unfinished if head else 0,
            queue=self._table(request, facts.queue),
            timers=self._table(request, facts.timers),
            failed=self._table(request, failed[:_TURNS_SHOWN]),
            all_failed=self._turn_list(request, status="failed", **own),
            error=last and readable and display.block(content(last, "error")),
            history=has_history and history.as_chat(self.admin_site, request, backend, said),
            erase=self.may(request, "erase_conversation") and self.url("erase", ref=ref),
        )

    def _table(self, request: HttpRequest, turns: Any) -> list[list[object]]:
        def row(turn: Any) -> list[object]:
            site, model = self.admin_site, models.Lock if turn.status == "running" else models.Turn
            operator = site.is_registered(model) and site.get_model_admin(model)
            back = display.conversation_url(site.name, turn.conversation_ref)
            lease = turn.lease_until and display.time_left(turn.lease_until, turn.now)
            return [
                event_of(turn) if display.may_read_text(request) else gettext("(hidden)"),
                status_of(turn),
                display.labelled(turn.attempt, ngettext("attempt", "attempts", turn.attempt)),
                display.with_note(display.holder(turn.owner), lease or ""),
                operator.links(request, turn, back) if isinstance(operator, OperableAdmin) else "",
            ]

        return [row(turn) for turn in turns]

    def _erase(self, request: HttpRequest) -> HttpResponse:
        conversation, prefix = _stored(request.GET.get("ref", ""))
        if request.method != "POST":
            return self.page(
                request,
                "confirm",
                title=gettext("Erase"),
                warning=gettext(
                    "This conversation's state, subscription, turns, timers and actions, and what "
                    "everyone said in it, are deleted for good."
                ),
                lines=[display.text(conversation.key, 400)],
                action=self.url("erase", ref=conversation.id),
                back=display.conversation_url(self.admin_site.name, conversation.id),
            )
        if channel := where.channel_of(conversation.scope):
            counts = channel.erase_conversation(conversation.key)
        else:
            counts = conversations.erase(where.store_of(prefix), conversation)
        done = (
            gettext(
                "Erased. States: %(states)d, subscriptions: %(subscriptions)d, turns: %(turns)d, "
                "timers: %(timers)d, actions: %(actions)d, entries: %(transcripts)d."
            )
            % counts
        )
        audit(request, models.Conversation, gettext("Erase: a conversation"), done)
        self.message_user(request, done)
        return HttpResponseRedirect(self.url("changelist"))

"""One page with all that decides whether a conversation gets an answer."""

from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from chat_state import models
from chat_state.admin import display, where
from chat_state.admin.base import ReadOnlyAdmin
from chat_state.admin.filters import ChannelFilter
from chat_state.admin.operations import OperableAdmin
from chat_state.admin.turns import status_badge, wait_time
from chat_state.runtime import registry
from chat_state.stores.codec import decode
from chat_state.stores.database.clock import Now, live
from chat_state.stores.ids import is_digest
from chat_state.stores.records import Conversation, Scope

_QUEUE_SHOWN = 50
# An idle conversation has no head, so any row of it may have to say what it is called.
_NAMED_BY: list[tuple[Any, str, str]] = [
    (models.Conversation, "id", "key"),
    (models.Subscription, "id", "key"),
    (models.ThreadState, "id", "key"),
    (models.Turn, "conversation_ref", "conversation"),
    (models.Action, "conversation_ref", "conversation"),
    (models.TranscriptEntry, "conversation_ref", "conversation"),
]


def _find(ref: str) -> Conversation:
    for model, ref_column, key_column in _NAMED_BY if is_digest(ref) else ():
        rows = model.objects.using(where.database()).filter(**{ref_column: ref})
        for prefix, channel, key in rows.values_list("prefix", "channel", key_column)[:1]:
            return Scope.of(prefix, channel).conversation(key)
    raise Http404(gettext("Nothing is stored for this conversation."))


def _diagnose(
    conversation: Conversation, queue: list[Any], failed: Any, subscribed: bool
) -> tuple[str, str]:
    """A sentence, and its tone."""
    running = [turn for turn in queue if turn.status == "running"]
    if where.channel_of(conversation.scope) is None:
        return gettext("Its channel is no longer in this project, so nothing answers."), "error"
    if any(turn.lease_until <= turn.now for turn in running):
        return gettext("The worker of a turn is gone. The turn waits to be resumed."), "error"
    if running:
        return gettext("A turn is running."), "success"
    if queue:
        return gettext("Turns are waiting, and no worker has taken them yet."), "warning"
    if failed:
        return gettext("A turn failed, and has not been retried or discarded."), "error"
    if not subscribed:
        return gettext("It is not subscribed, so only mentions are answered."), "warning"
    return gettext("It is subscribed, and nothing is waiting."), "success"


@admin.register(models.Conversation)
class ConversationAdmin(ReadOnlyAdmin):
    """The list of conversations, and the page of one."""

    change_list_template = "admin/chat_state/conversations.html"
    list_display = ("conversation", "channel_", "unfinished", "waiting")
    list_display_links = None
    list_filter = (ChannelFilter,)
    search_fields = ("key",)
    ordering = ("-unfinished", "-expires_at")

    @admin.display(description=_("conversation"))
    def conversation(self, head: Any) -> str:
        return display.conversation_link(self.admin_site.name, head.id, head.key)

    @admin.display(description=_("channel"))
    def channel_(self, head: Any) -> str:
        return display.text(head.channel)

    def get_urls(self) -> list[URLPattern]:
        return [self.route("open", self._open), *super().get_urls()]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        names = [channel.name for channel in where.channels_here()]
        return super().changelist_view(request, {"channel_names": names})

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        if not self.has_view_permission(request) or request.method == "POST":
            raise PermissionDenied
        return self._show(request, _find(object_id))

    def _open(self, request: HttpRequest) -> HttpResponse:
        channel = registry.channels.get(request.GET.get("channel", ""))
        if channel is None or channel not in where.channels_here():
            raise Http404(gettext("No such channel is in this database."))
        return self._show(request, channel.scope.conversation(request.GET.get("key", "").strip()))

    def _show(self, request: HttpRequest, conversation: Conversation) -> HttpResponse:
        using, readable = where.database(), display.may_read_text(request)
        turns = models.Turn.objects.using(using).filter(live(), conversation_ref=conversation.id)
        turns = turns.annotate(now=Now())
        queue = list(turns.exclude(position=None).order_by("position")[:_QUEUE_SHOWN])
        failed = turns.filter(status="failed").order_by("-failed_at").first()
        subscribed = models.Subscription.objects.using(using).filter(id=conversation.id).exists()
        state = models.ThreadState.objects.using(using).filter(id=conversation.id).first()
        head = models.Conversation.objects.using(using).filter(id=conversation.id).first()
        return self.page(
            request,
            "conversation",
            title=gettext("Conversation"),
            key=display.text(conversation.key, 400),
            channel=display.text(conversation.channel),
            diagnosis=_diagnose(conversation, queue, failed, subscribed),
            subscribed=subscribed,
            readable=readable,
            has_state=state is not None,
            state=state and readable and display.json_block(decode(state.value)),
            unfinished=head.unfinished if head else 0,
            queue=[self._row(request, turn, readable) for turn in queue],
            failed=failed and [self._row(request, failed, readable)],
            error=failed and readable and display.block(failed.error),
        )

    def _row(self, request: HttpRequest, turn: Any, readable: bool) -> list[object]:
        model = models.Lock if turn.status == "running" else models.Turn
        operator = self.admin_site.is_registered(model) and self.admin_site.get_model_admin(model)
        return [
            display.event(turn.payload) if readable else gettext("(hidden)"),
            status_badge(turn),
            turn.attempt,
            wait_time(turn),
            display.holder(turn.owner),
            display.time_left(turn.lease_until, turn.now) if turn.status == "running" else "",
            operator.links(request, turn) if isinstance(operator, OperableAdmin) else "",
        ]

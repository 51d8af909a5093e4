"""The inbox, on any store: the chats that need a person, and the page on which one answers."""

from collections.abc import Callable
from functools import partial
from heapq import nsmallest
from itertools import islice
from operator import itemgetter
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin import AdminSite
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, reverse
from django.utils.translation import gettext
from django.views.decorators.http import require_POST

from chat_state import Channel, Outcome
from chat_state.admin import display, history, inbox_rows
from chat_state.admin.base import PagesAdmin
from chat_state.admin.operations import audit
from chat_state.contrib.pages.attachments import headers_for
from chat_state.contrib.pages.queued import queued_messages
from chat_state.exceptions import ChatStateError, InvalidValue, MissingKey, StoreUnavailable
from chat_state.log import logger
from chat_state.models import Inbox
from chat_state.runtime import registry
from chat_state.runtime.events.message import files_in
from chat_state.runtime.events.staff import StaffReply, StaffReplyPayload
from chat_state.runtime.replies.content import check_length
from chat_state.runtime.transcripts import public
from chat_state.stores.ids import digest, is_digest, is_entry_id, nonce
from chat_state.stores.records import Conversation, Entry, EntryQuery, StoredChat, Turn

_ROWS_SHOWN = 100
Act = Callable[[HttpRequest, Channel[Any], StoredChat], None]


def chat_url(site: AdminSite, request: HttpRequest, where: Conversation) -> str:
    """The URL of a chat's page in the inbox. Empty for someone who may not see it."""
    if not (site.is_registered(Inbox) and request.user.has_perm("chat_state.view_inbox")):
        return ""
    return reverse("admin:chat_state_inbox_chat", query=_chat_params(where), current_app=site.name)


def _chat_params(where: Conversation) -> dict[str, str]:
    return {"channel": where.channel, "id": where.id}


def _chat_of(request: HttpRequest) -> tuple[Channel[Any], StoredChat]:
    channel, id_ = registry.channels.get(request.GET.get("channel", "")), request.GET.get("id", "")
    chat = channel.setup.storage.chats.get(id_) if channel and is_digest(id_) else None
    if not (channel and chat and chat.scope == channel.scope.id):
        raise Http404(gettext("No such chat is stored."))
    return channel, chat


@admin.register(Inbox)
class InboxAdmin(PagesAdmin):
    def get_urls(self) -> list[URLPattern]:
        acts: list[tuple[str, Act, str, str]] = [
            ("take_over", self._take_over, "take_over_chat", gettext("Take over")),
            ("hand_back", self._hand_back, "hand_back_chat", gettext("Hand back")),
            ("reply", self._reply, "reply_to_chat", gettext("Reply")),
            ("decide", self._decide, "decide_approval", gettext("Decide")),
        ]
        own = [
            self.route(name, require_POST(partial(self._perform, act, label)), permission)
            for name, act, permission, label in acts
        ]
        return [
            self.route("chat", self._chat),
            self.route("file", self._file),
            *own,
            *super().get_urls(),
        ]

    # The pages

    def main_page(self, request: HttpRequest) -> HttpResponse:
        chats, approvals, outages = list[Any](), list[Any](), []
        for channel in registry.channels.values():
            try:
                storage, now = channel.setup.storage, channel.store.now()
                oldest = islice(storage.chats.in_inbox(channel.scope.id), _ROWS_SHOWN)
                chats += (inbox_rows.chat_row(channel, chat, now) for chat in oldest)
                asked = islice(storage.actions.open_for_staff(channel.scope), _ROWS_SHOWN)
                approvals += inbox_rows.approval_rows(channel, asked, now)
            except StoreUnavailable as error:
                outages.append(str(error))
        rows = [
            [
                row | {"url": self.url("chat", **_chat_params(row["where"]))}
                for row in nsmallest(_ROWS_SHOWN, each, itemgetter("since"))
            ]
            for each in (chats, approvals)
        ]
        return self.page(
            request,
            "inbox",
            title=gettext("Inbox"),
            chats=rows[0],
            approvals=rows[1],
            is_cut=max(len(chats), len(approvals)) >= _ROWS_SHOWN,
            count=len(approvals) + sum(bool(c["unanswered"] or not c["assignee"]) for c in chats),
            away=outages,
            has_channels=len(registry.channels) > 1,
        )

    def _chat(self, request: HttpRequest) -> HttpResponse:
        """One chat's page.

        It polls with the tag that it has ``seen``, and gets 204 if that is current.
        """
        channel, chat = _chat_of(request)
        setup, where = channel.setup, chat.where
        snapshot = setup.turns.load(where)
        tag = digest(snapshot.head.version, repr(chat), str(snapshot.clock // 30))
        if request.GET.get("seen") == tag:
            return HttpResponse(status=204)
        turns = setup.turns.all_in(where) if snapshot.head.version else []
        said = EntryQuery(setup.scope, None, where, setup.rules.retention)
        is_mine = chat.assignee == request.user.get_username()
        may_take = not chat.assignee and self.may(request, "take_over_chat")
        offered = {
            "take_over": may_take,
            "hand_back": chat.staff_since and self.may(request, "hand_back_chat"),
            "reply": (is_mine or may_take) and self.may(request, "reply_to_chat"),
            "decide": self.may(request, "decide_approval"),
        }
        return self.page(
            request,
            "inbox_chat",
            title=gettext("Chat"),
            tag=tag,
            address=self.url("chat", **_chat_params(where)),
            chat=inbox_rows.chat_row(channel, chat, snapshot.clock),
            is_mine=is_mine,
            assignee=chat.assignee,
            history=history.as_chat(
                self.admin_site, request, setup.storage.backend, said, self._file_url
            ),
            queued=_not_yet_in_transcript(channel, where, turns),
            notes=_notes(turns),
            approvals=[
                *inbox_rows.approval_rows(
                    channel, setup.storage.actions.open_in(where), snapshot.clock
                )
            ],
            urls={
                name: self.url(name, **_chat_params(where)) for name, may in offered.items() if may
            },
            form_id=nonce(),
            draft=request.POST.get("text", ""),
        )

    def _file_url(self, entry: Entry, number: int) -> str:
        return self.url("file", **_chat_params(entry.conversation), entry=entry.id, number=number)

    def _file(self, request: HttpRequest) -> HttpResponse:
        (channel, chat), id_ = _chat_of(request), request.GET.get("entry", "")
        found = channel.setup.storage.transcripts.get(chat.where, [id_]) if is_entry_id(id_) else []
        try:
            files = {
                str(n): file for each in found for n, file in enumerate(files_in(public(each).data))
            }
            if file := files.get(request.GET.get("number", "")):
                return HttpResponse(
                    channel.thread(chat.key).download(file), headers=headers_for(file)
                )
        except ChatStateError as error:
            raise Http404(str(error)) from error
        raise Http404(gettext("This chat has no such file."))

    # What staff can do

    def _perform(self, act: Act, label: str, request: HttpRequest) -> HttpResponse:
        """Run and audit a staff action.

        After an error the page is shown again, with what was typed.
        """
        channel, chat = _chat_of(request)
        try:
            act(request, channel, chat)
        except ChatStateError as error:
            self.message_user(request, str(error), messages.ERROR)
            return self._chat(request)
        audit(request, Inbox, f"{label}: {chat.id[:12]}", label)
        is_done = act == self._hand_back
        return HttpResponseRedirect(
            self.url("changelist") if is_done else self.url("chat", **_chat_params(chat.where))
        )

    def _take_over(self, request: HttpRequest, channel: Channel[Any], chat: StoredChat) -> None:
        if not channel.take_over(chat.key, request.user.get_username()):
            raise ChatStateError(gettext("Someone else has taken this chat over."))

    def _hand_back(self, request: HttpRequest, channel: Channel[Any], chat: StoredChat) -> None:
        if request.POST.get("assignee", "") != chat.assignee and chat.assignee:
            raise ChatStateError(gettext("Someone else has taken this chat over."))
        channel.hand_back(chat.key)

    def _reply(self, request: HttpRequest, channel: Channel[Any], chat: StoredChat) -> None:
        """Send a staff reply.

        The same form and text make the same event, so a double click posts once.
        """
        if not (text := request.POST.get("text", "").replace("\r\n", "\n").strip()):
            raise InvalidValue(gettext("The reply is empty."))
        check_length(len(text))
        if chat.assignee != request.user.get_username():
            if not self.may(request, "take_over_chat"):
                raise ChatStateError(
                    gettext("Only the person who has taken a chat over can reply.")
                )
            self._take_over(request, channel, chat)
            audit(request, Inbox, f"{gettext('Take over')}: {chat.id[:12]}", gettext("Take over"))
        # A customer is shown no user name, since that is half of a login.
        author = getattr(request.user, "first_name", "").strip() or gettext("Staff")
        asked = inbox_rows.last_entry(channel, chat, ["user"])
        reply = StaffReply(
            id=digest(request.POST.get("form_id", ""), text),
            conversation=chat.key,
            name="staff",
            data={"content": text, "author": author},
            user_id=(asked.user_id if asked else chat.user_id) or None,
            dedup_ttl=86400,
        )
        _dispatching(channel, partial(channel.dispatch, reply))

    def _decide(self, request: HttpRequest, channel: Channel[Any], chat: StoredChat) -> None:
        id_, choice = request.GET.get("approval", ""), request.POST.get("choice", "")
        is_open = any(each.id == id_ for each in channel.setup.storage.actions.open_in(chat.where))
        decide = partial(channel.decide, id_, choice, by=request.user.get_username())
        if not is_open or _dispatching(channel, decide) in (
            Outcome.ALREADY_DECIDED,
            Outcome.EXPIRED,
        ):
            raise ChatStateError(gettext("That request was no longer open."))
        self.message_user(request, gettext("You have decided: %s") % choice)


def _dispatching(channel: Channel[Any], dispatch: Callable[[], Outcome]) -> Outcome:
    """Call ``dispatch``, and turn a handler's error into a ``ChatStateError`` for the page.

    Such an error comes back with inline delivery, and its turn is then a failed one.
    """
    try:
        return dispatch()
    except ChatStateError:
        raise
    except Exception as error:
        logger.exception("A turn from the inbox of channel %r has failed.", channel.name)
        raise ChatStateError(
            gettext("Its turn has failed, with %s.") % type(error).__name__
        ) from error


def _not_yet_in_transcript(
    channel: Channel[Any], where: Conversation, turns: list[Turn]
) -> list[str]:
    waiting = sorted(
        (t for t in turns if t.position is not None and not t.attempt),
        key=lambda t: t.position or 0,
    )
    try:
        return [
            display.text(each.text, display.PAGE)
            for _, each in queued_messages(channel.setup, where, waiting)
        ]
    except MissingKey:
        return [display.text(display.UNREADABLE)]


def _notes(turns: list[Turn]) -> list[tuple[str, str]]:
    """Notes on the chat's unfinished and failed turns, each with its tone."""
    replies = {turn.status for turn in turns if turn.kind == StaffReplyPayload.kind}
    others = {turn.status for turn in turns if turn.kind in ("message", "click")}
    notes = [
        (
            "failed" in replies,
            gettext("A reply from staff could not be sent. See the failed turns."),
            "error",
        ),
        (replies - {"failed"}, gettext("A reply from staff is on its way."), "info"),
        ("failed" in others, gettext("The assistant has failed to answer a message."), "warning"),
        (others & {"running", "waiting"}, gettext("The assistant is answering."), "info"),
    ]
    return [(note, tone) for applies, note, tone in notes if applies]

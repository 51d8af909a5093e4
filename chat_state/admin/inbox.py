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
from chat_state.exceptions import ChatStateError, MissingKey, StoreUnavailable
from chat_state.log import logger
from chat_state.models import Inbox
from chat_state.runtime import registry
from chat_state.runtime.events.message import files_in
from chat_state.runtime.events.staff import StaffReply, StaffReplyPayload
from chat_state.runtime.replies.content import check_length
from chat_state.runtime.transcripts import public
from chat_state.stores.ids import digest, is_digest, is_entry_id, nonce
from chat_state.stores.records import (
    Conversation,
    Entry,
    EntryQuery,
    StoredAction,
    StoredChat,
    Turn,
)

_ROWS_SHOWN = 100
Act = Callable[[HttpRequest, Channel[Any], StoredChat], None]


class _Refusal(ChatStateError):
    """The inbox has refused what staff asked for, and nothing was done."""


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
        waiting, taken, approvals, outages = list[Any](), list[Any](), list[Any](), []
        for channel in registry.channels.values():
            try:
                storage, now = channel.setup.storage, channel.store.now()
                waiting += _chat_rows(channel, now, is_taken=False)
                taken += _chat_rows(channel, now, is_taken=True)
                asked = islice(storage.actions.open_for_staff(channel.scope), _ROWS_SHOWN)
                approvals += inbox_rows.approval_rows(channel, asked, now)
            except StoreUnavailable as error:
                outages.append(str(error))
        return self.page(
            request,
            "inbox",
            title=gettext("Inbox"),
            chats=sorted(self._oldest(waiting) + self._oldest(taken), key=itemgetter("since")),
            approvals=self._oldest(approvals),
            is_cut=max(map(len, (waiting, taken, approvals))) >= _ROWS_SHOWN,
            count=len(approvals) + len(waiting) + sum(bool(row["unanswered"]) for row in taken),
            away=outages,
            has_channels=len(registry.channels) > 1,
        )

    def _oldest(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The rows that are shown, each with the address of its chat."""
        shown = nsmallest(_ROWS_SHOWN, rows, itemgetter("since"))
        return [row | {"url": self.url("chat", **_chat_params(row["where"]))} for row in shown]

    def _chat(self, request: HttpRequest) -> HttpResponse:
        """One chat's page.

        It polls with the tag that it has ``seen``, and gets 204 if that is current.
        """
        channel, chat = _chat_of(request)
        setup, where = channel.setup, chat.where
        snapshot = setup.turns.load(where)
        signed_in = getattr(request.user, "last_login", None)  # A sign-in changes the CSRF token.
        tag = digest(snapshot.head.version, repr((chat, snapshot.clock // 30, signed_in)))
        if request.GET.get("seen") == tag:
            return HttpResponse(status=204)
        turns = setup.turns.all_in(where) if snapshot.head.version else []
        said = EntryQuery(setup.scope, None, where, setup.rules.retention)
        offered = {
            "take_over": not chat.assignee and self.may(request, "take_over_chat"),
            "hand_back": chat.staff_since and self.may(request, "hand_back_chat"),
            "reply": self.may(request, "reply_to_chat"),
            "decide": self.may(request, "decide_approval"),
        }
        return self.page(
            request,
            "inbox_chat",
            title=gettext("Chat"),
            tag=tag,
            address=self.url("chat", **_chat_params(where)),
            chat=inbox_rows.chat_row(channel, chat, snapshot.clock),
            is_mine=chat.assignee == request.user.get_username(),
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
            form_id=request.POST.get("form_id") or nonce(),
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

        After an error the page is shown again, with what was typed. It keeps its ``form_id``, so
        sending a failed reply again reruns that reply's turn.
        """
        channel, chat = _chat_of(request)
        try:
            act(request, channel, chat)
        except Exception as error:
            # With inline delivery this may be a turn's error, and what staff have done stands.
            if not isinstance(error, _Refusal):
                _audit(request, chat, gettext("%s, with an error") % label)
            self.message_user(request, _explained(error, channel), messages.ERROR)
            return self._chat(request)
        _audit(request, chat, label)
        is_done = act == self._hand_back
        return HttpResponseRedirect(
            self.url("changelist") if is_done else self.url("chat", **_chat_params(chat.where))
        )

    def _take_over(self, request: HttpRequest, channel: Channel[Any], chat: StoredChat) -> None:
        if not channel.take_over(chat.key, request.user.get_username()):
            raise _Refusal(gettext("Someone else has taken this chat over."))

    def _hand_back(self, request: HttpRequest, channel: Channel[Any], chat: StoredChat) -> None:
        if request.POST.get("assignee", "") != chat.assignee and chat.assignee:
            raise _Refusal(gettext("Someone else has taken this chat over."))
        channel.hand_back(chat.key)

    def _reply(self, request: HttpRequest, channel: Channel[Any], chat: StoredChat) -> None:
        """Send a staff reply.

        The same form and text make the same event, so a double click posts once.
        """
        if not (text := request.POST.get("text", "").replace("\r\n", "\n").strip()):
            raise _Refusal(gettext("The reply is empty."))
        check_length(len(text))
        # A customer is shown no user name, since that is half of a login.
        author = getattr(request.user, "first_name", "").strip() or gettext("Staff")
        asked = inbox_rows.last_entry(channel, chat, ["user"])
        reply = StaffReply(
            id=digest(request.POST.get("form_id", ""), text),
            conversation=chat.key,
            name="staff",
            data={"content": text, "author": author},
            user_id=(asked.user_id if asked else chat.user_id) or None,
            platform=asked.platform if asked else "web",
            dedup_ttl=86400,
        )
        turn_id = chat.where.turn_id(reply.platform, reply.id)
        if channel.setup.turns.load(chat.where, turn_id).event_finished:
            return  # It was sent, and the chat may have been handed back since.
        if chat.assignee != request.user.get_username():
            if not self.may(request, "take_over_chat"):
                raise _Refusal(gettext("Only the person who has taken a chat over can reply."))
            self._take_over(request, channel, chat)
            _audit(request, chat, gettext("Take over"))
        channel.dispatch(reply)

    def _decide(self, request: HttpRequest, channel: Channel[Any], chat: StoredChat) -> None:
        id_, choice = request.GET.get("approval", ""), request.POST.get("choice", "")
        actions = channel.setup.storage.actions
        is_open = any(each.id == id_ for each in actions.open_in(chat.where))
        by, too_late = request.user.get_username(), (Outcome.ALREADY_DECIDED, Outcome.EXPIRED)
        if not is_open or channel.decide(id_, choice, by=by) in too_late:
            raise _Refusal(_why_not_open(actions.get(id_) if is_digest(id_) else None, chat))
        self.message_user(request, gettext("You have decided: %s") % choice)


def _chat_rows(channel: Channel[Any], now: float, *, is_taken: bool) -> list[dict[str, Any]]:
    chats = channel.setup.storage.chats.in_inbox(channel.scope.id, is_taken=is_taken)
    return [inbox_rows.chat_row(channel, chat, now) for chat in islice(chats, _ROWS_SHOWN)]


def _why_not_open(action: StoredAction | None, chat: StoredChat) -> str:
    if not (action and action.conversation.id == chat.id and action.choice and action.decided_by):
        return gettext("That request was no longer open.")
    decision = {"by": action.decided_by, "choice": action.choice}
    return gettext("That request was no longer open. %(by)s has decided: %(choice)s") % decision


def _audit(request: HttpRequest, chat: StoredChat, done: str) -> None:
    what = f"{done}: {chat.id[:12]}"
    if approval := request.GET.get("approval"):
        choice = display.shortened(request.POST.get("choice", ""), 60)
        details = {"choice": choice, "id": display.shortened(approval[:12], 12)}
        what += gettext(" (%(choice)s, for %(id)s)") % details
    audit(request, Inbox, what, done)


def _explained(error: Exception, channel: Channel[Any]) -> str:
    """What staff are told of an error. A handler's own may quote anything, and is only named."""
    if isinstance(error, ChatStateError):
        return str(error)
    logger.error("Work from the inbox of channel %r has failed.", channel.name, exc_info=error)
    return gettext("That has failed, with %s.") % type(error).__name__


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
    messages = {turn.status for turn in turns if turn.kind == "message"}
    clicks = {turn.status for turn in turns if turn.kind == "click"}
    notes = [
        (
            "failed" in replies,
            gettext("A reply from staff could not be sent. See the failed turns."),
            "error",
        ),
        (replies - {"failed"}, gettext("A reply from staff is on its way."), "info"),
        (
            "failed" in clicks,
            gettext("A decision or a click may not have been carried out. See the failed turns."),
            "error",
        ),
        ("failed" in messages, gettext("The assistant has failed to answer a message."), "warning"),
        (
            (messages | clicks) & {"running", "waiting"},
            gettext("The assistant is answering."),
            "info",
        ),
    ]
    return [(note, tone) for applies, note, tone in notes if applies]

"""One page for each user: their conversations and history, export and erasure."""

from collections import Counter
from tempfile import TemporaryFile
from typing import Any

from django.contrib import messages
from django.http import (
    FileResponse,
    Http404,
    HttpRequest,
    HttpResponse,
    HttpResponseRedirect,
)
from django.http.response import HttpResponseBase
from django.urls import URLPattern
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext
from django.views.decorators.http import require_POST

from chat_state import models
from chat_state.admin import display, entries, history
from chat_state.admin.base import PagesAdmin
from chat_state.admin.conversations import locate
from chat_state.admin.operations import audit
from chat_state.admin.sources import sources_of
from chat_state.exceptions import ChatStateError
from chat_state.runtime.upkeep.conversations import keys_of_user
from chat_state.runtime.upkeep.users import UserData, stream_export
from chat_state.stores.arguments import MAX_KEY_LENGTH
from chat_state.stores.records import Conversation, EntryQuery

_CONVERSATIONS_SHOWN, _CONVERSATIONS_NAMED, _ENTRIES_READ = 100, 10, 2000


def _user(request: HttpRequest) -> str:
    user_id = request.GET.get("user", "")
    if not 0 < len(user_id) <= MAX_KEY_LENGTH:
        raise Http404(gettext("No user was named."))
    return user_id


def _by_channel(request: HttpRequest, user_id: str) -> list[UserData]:
    return [
        UserData.in_channel(each.setup, user_id)
        if each.setup
        else UserData.in_removed_channel(each.store, each.scope.channel, user_id)
        for each in sources_of(request)
    ]


def _conversations_of(request: HttpRequest, user_id: str) -> list[Conversation]:
    """The user's conversations in each channel, up to the number that a page shows."""
    return [
        source.scope.conversation(key)
        for source in sources_of(request)
        for keys in [keys_of_user(source.storage, source.scope, user_id, _ENTRIES_READ)]
        for key in [*dict.fromkeys(keys)][:_CONVERSATIONS_SHOWN]
    ]


def _meant_instead(request: HttpRequest, user_id: str) -> list[str]:
    """If nothing is stored under this id: the users who have it on some platform."""

    def is_stored(each: str) -> bool:
        return any(_conversations_of(request, each))

    return (
        [] if is_stored(user_id) else [*filter(is_stored, entries.ids_meant_by(request, user_id))]
    )


class UsersAdmin(PagesAdmin):
    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("chat", self._show),
            self.route("export", require_POST(self._export), "export_user"),
            self.route("erase", self._erase, "erase_user"),
            *super().get_urls(),
        ]

    def _conversations(self, request: HttpRequest, user_id: str) -> dict[str, SafeString]:
        site = self.admin_site
        return {
            each.id: format_html(
                "{} ({})",
                display.conversation_link(site, request, each),
                display.text(each.channel),
            )
            for each in _conversations_of(request, user_id)
        }

    def _histories(self, request: HttpRequest, user_id: str) -> list[tuple[str, dict[str, Any]]]:
        """The user's history in each channel in which they have entries."""
        found: list[tuple[str, dict[str, Any]]] = []
        for data in _by_channel(request, user_id):
            retention = data.setup.rules.retention if data.setup else None
            query = EntryQuery(data.scope, user_id, None, retention)
            chat = history.as_chat(self.admin_site, request, data.store.storage.backend, query)
            found += [(display.text(data.scope.channel), chat)] if chat["entries"] else []
        return found

    def _show(self, request: HttpRequest) -> HttpResponse:
        user_id = _user(request)
        conversations = self._conversations(request, user_id)
        meant = [] if conversations else _meant_instead(request, user_id)
        if len(meant) == 1:
            return HttpResponseRedirect(self.url("chat", user=meant[0]))
        return self.page(
            request,
            "user",
            title=gettext("User"),
            outages=sources_of(request).outages,
            user_id=display.text(user_id, 400),
            meant=[display.user_link(self.admin_site, request, other) for other in meant],
            conversations=[*conversations.values()],
            histories=self._histories(request, user_id),
            export=len(meant) < 2
            and self.may(request, "export_user")
            and self.url("export", user=user_id),
            erase=len(meant) < 2
            and self.may(request, "erase_user")
            and self.url("erase", user=user_id),
        )

    def _ask_which_user(self, request: HttpRequest) -> HttpResponse | None:
        """Redirect to a choice of users if the id lacks its platform.

        Raises if a store is away, since an export or an erasure must not pass over one.
        """
        sources_of(request).require_all()
        if not _meant_instead(request, _user(request)):
            return None
        said = gettext("That id may be on several platforms. Choose the user whom you mean.")
        self.message_user(request, said, messages.WARNING)
        return HttpResponseRedirect(self.url("chat", user=_user(request)))

    def _export(self, request: HttpRequest) -> HttpResponseBase:
        if question := self._ask_which_user(request):
            return question
        # All of it is read first, so that an error gives no file that only looks whole.
        file = TemporaryFile()  # noqa: SIM115  # The response closes it.
        try:
            pieces = stream_export(_user(request), _by_channel(request, _user(request)))
            file.writelines(piece.encode() for piece in pieces)
        except ChatStateError as error:
            file.close()
            self.message_user(request, gettext("Nothing was exported. %s") % error, messages.ERROR)
            return HttpResponseRedirect(self.url("chat", user=_user(request)))
        file.seek(0)
        what = gettext("Export: a user's chat data")
        audit(request, models.TranscriptEntry, what, gettext("Export"))
        return FileResponse(file, as_attachment=True, filename="chat-user.json")

    def _erase(self, request: HttpRequest) -> HttpResponse:
        if question := self._ask_which_user(request):
            return question
        user_id = _user(request)
        conversations = self._conversations(request, user_id)
        left = gettext(
            "It leaves the state, subscription and key of a conversation that is not private, and "
            "what others said there. Erase such a conversation on its own page."
        )
        if request.method != "POST":
            return self.page(
                request,
                "confirm",
                title=gettext("Erase"),
                subject=display.text(user_id, 400),
                warning=gettext(
                    "This user's transcripts, turns, actions and private conversations are deleted "
                    "for good, in every channel, and they can no longer click others' buttons."
                )
                + f" {left}",
                lines=[*conversations.values()],
                action=self.url("erase", user=user_id),
                back=self.url("chat", user=user_id),
            )
        counts = Counter({"transcripts": 0, "turns": 0, "actions": 0})
        for data in _by_channel(request, user_id):
            counts.update(data.erase())
        done = gettext("Erased. Entries: %(transcripts)d, turns: %(turns)d, actions: %(actions)d.")
        what = gettext("Erase: a user's chat data")
        audit(request, models.TranscriptEntry, what, done % counts)
        if counts.total():
            self.message_user(request, done % counts)
        else:
            none = gettext("No entry, turn or action was stored under this id.")
            self.message_user(request, none, messages.WARNING)
        if kept := [link for ref, link in conversations.items() if locate(request, ref)]:
            named = format_html_join(", ", "{}", zip(kept[:_CONVERSATIONS_NAMED]))
            self.message_user(request, format_html("{} {}", left, named), messages.WARNING)
        return HttpResponseRedirect(self.url("changelist"))

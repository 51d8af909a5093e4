"""The replies that their readers have rated, on any store."""

from itertools import islice

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext

from chat_state.admin import history
from chat_state.admin.base import OneChannelAdmin
from chat_state.admin.inbox import chat_url
from chat_state.models import Feedback

_PER_PAGE = 50
_SCORES = {"down": -1, "up": 1}


@admin.register(Feedback)
class FeedbackAdmin(OneChannelAdmin):
    def main_page(self, request: HttpRequest) -> HttpResponse:
        channel, site = self.channel(request), self.admin_site
        thumbs = request.GET.get("thumbs", "")
        found = []
        if channel:
            storage, retention = channel.setup.storage, channel.setup.rules.retention
            before = history.entry_before(request, storage.backend, channel.scope.id)
            after = before if before and before.rated_at else None
            rated = storage.transcripts.rated(channel.scope, _SCORES.get(thumbs), retention, after)
            found = [*islice(rated, _PER_PAGE + 1)]
        entries = [
            shown | {"link": chat_url(site, request, entry.conversation)}
            for entry in found[:_PER_PAGE]
            if (shown := history.shown_entry(site, request, entry))
        ]
        return self.page(
            request,
            "feedback",
            title=gettext("Feedback"),
            entries=entries,
            thumbs=thumbs,
            **history.pager(request, found, _PER_PAGE),
        )

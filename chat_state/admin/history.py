"""Transcript entries as a chat, a page at a time."""

from typing import Any

from django.contrib.admin import AdminSite
from django.db.models import QuerySet
from django.http import HttpRequest

from chat_state.admin import display
from chat_state.admin.stored import content
from chat_state.stores import damage
from chat_state.stores.codec import load_json

_PER_PAGE = 50


def data_of(entry: Any) -> str:
    with damage.passing_over(f"The data of entry {entry.pk}"):
        return display.json_block(load_json(content(entry, "data"))) if entry.data else ""
    return ""


def as_chat(site: AdminSite, request: HttpRequest, newest_first: QuerySet[Any]) -> dict[str, Any]:
    """The context of ``history.html``."""
    before = request.GET.get("before", "")
    if before.isdecimal() and len(before) < 19:
        newest_first = newest_first.filter(id__lt=int(before))
    found, query = list(newest_first[: _PER_PAGE + 1]), request.GET.copy()
    shown = found[:_PER_PAGE]
    query.pop("before", None)
    newest = f"{request.path}?{query.urlencode()}"
    return {
        "entries": [
            {
                "role": row.role,
                "text": display.text(content(row, "text"), display.PAGE),
                "data": data_of(row),
                "time": display.moment(row.created_at),
                "user": display.user_link(site, request, row.user_id),
                "conversation": display.conversation_link(
                    site, request, row.conversation_ref, row.conversation
                ),
            }
            for row in reversed(shown)
        ],
        "older": len(found) > len(shown) and f"{newest}&before={shown[-1].id}",
        "newest": before and newest,
    }

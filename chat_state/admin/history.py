"""Transcript entries as a chat, a page at a time, from any store."""

import json
from collections.abc import Callable
from itertools import islice
from typing import Any

from django.contrib.admin import AdminSite
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from chat_state import Card, File, Source, ToolCall, TranscriptEntry
from chat_state.admin import display
from chat_state.contrib.agents.coverage import COMPACTED
from chat_state.contrib.agents.dialect import Result
from chat_state.contrib.agents.notes import note_of, parts_of
from chat_state.contrib.pages.attachments import PICTURES
from chat_state.contrib.pages.markup import Node, blocks_of
from chat_state.exceptions import MissingKey
from chat_state.runtime.effects.entries import AGENT_NOTE, IS_STOPPED, REPLY_VIEW, reply_view_in
from chat_state.runtime.events.message import MESSAGE
from chat_state.runtime.transcripts import public
from chat_state.stores import damage
from chat_state.stores.backend import Backend
from chat_state.stores.chat.transcripts import TranscriptStorage
from chat_state.stores.ids import is_entry_id
from chat_state.stores.kinds import ENTRY
from chat_state.stores.records import Entry, EntryQuery

_PER_PAGE = 50
_OUR_KEYS = (AGENT_NOTE, REPLY_VIEW, MESSAGE, IS_STOPPED)
FileUrl = Callable[[Entry, int], str]
"""Gives the URL of a file, from its entry and its number in that entry."""


def as_chat(
    site: AdminSite,
    request: HttpRequest,
    backend: Backend,
    query: EntryQuery,
    file_url: FileUrl | None = None,
) -> dict[str, Any]:
    """The context of ``history.html``."""
    before = entry_before(request, backend, query.scope.id)
    entries = TranscriptStorage(backend).find(query._replace(after=before), _PER_PAGE + 1)
    found = [*islice(entries, _PER_PAGE + 1)]
    shown = (shown_entry(site, request, entry, file_url) for entry in reversed(found[:_PER_PAGE]))
    return {"entries": [*filter(None, shown)], **pager(request, found, _PER_PAGE)}


def entry_before(request: HttpRequest, backend: Backend, scope_id: str) -> Entry | None:
    """The last entry of the page before, which the address names."""
    id_ = request.GET.get("before", "")
    found = backend.get(ENTRY, [id_]) if is_entry_id(id_) else []
    return next((entry for entry in found if entry.conversation.scope == scope_id), None)


def pager(request: HttpRequest, found: list[Entry], size: int) -> dict[str, Any]:
    """The addresses of the next page and of the first. ``found`` has one more than a page."""
    query = request.GET.copy()
    is_later, _ = query.pop("before", None), query.pop("seen", None)
    newest = f"{request.path}?{query.urlencode()}"
    older = len(found) > size and f"{newest}&before={found[size - 1].id}"
    return {"older": older, "newest": is_later and newest}


def shown_entry(
    site: AdminSite, request: HttpRequest, stored: Entry, file_url: FileUrl | None = None
) -> dict[str, Any] | None:
    """An entry as the template shows it.

    None for an agent's note with nothing for people to read.
    """
    about = {
        "role": stored.role,
        "time": display.moment(stored.created_at),
        "user": display.user_link(site, request, stored.user_id) if stored.user_id else "",
        "conversation": display.conversation_link(site, request, stored.conversation),
    }
    try:
        with damage.passing_over(f"Entry {stored.id}"):
            contents = _contents(
                public(stored), lambda number: file_url and file_url(stored, number)
            )
            return about | contents if any(contents.values()) or stored.role != "tool" else None
    except MissingKey:
        return about | {"text": display.text(display.UNREADABLE)}
    return about


def _contents(entry: TranscriptEntry, file_url: Callable[[int], object]) -> dict[str, Any]:
    note, parts = note_of(entry), entry.parts
    data = entry.data if isinstance(entry.data, dict) else {}
    is_markdown = reply_view_in(data).get("is_markdown", bool(note))
    files = enumerate(each for each in parts if isinstance(each, File))
    # An agent's results have entries of their own, also where its answer is not streamed.
    # A compacted history only repeats them.
    results = () if note.get("mark") == COMPACTED else parts_of(note)
    calls = [_agents_call(note, each) for each in results if isinstance(each, Result)]
    calls += [_call(each) for each in parts if isinstance(each, ToolCall) and not note]
    own_data = {k: v for k, v in data.items() if k not in _OUR_KEYS} if data else entry.data
    return {
        "text": _html(blocks_of(display.shortened(entry.text, display.PAGE), is_markdown)),
        "author": entry.author and display.text(entry.author),
        "files": [(display.text(f.name), file_url(n), f.media_type in PICTURES) for n, f in files],
        "cards": [_card(each) for each in parts if isinstance(each, Card)],
        "sources": [
            (s.url, display.text(s.title or s.url)) for s in parts if isinstance(s, Source)
        ],
        "calls": calls,
        "data": "" if own_data in (None, {}) else display.json_block(own_data),
        "score": entry.score,
        "comment": entry.comment and display.text(entry.comment, display.PAGE),
        "is_cancelled": entry.role != "tool"
        and (entry.is_cancelled or IS_STOPPED in reply_view_in(data)),
    }


def _agents_call(note: dict[str, Any], result: Result) -> dict[str, Any]:
    name, _, arguments = str(note.get("call", "")).partition("(")
    return _call(ToolCall("call", name or "?", arguments.removesuffix(")"), result=result.value))


def _call(call: ToolCall) -> dict[str, Any]:
    outcome = call.result if call.error is None else call.error
    texts = (
        v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)
        for v in (call.arguments, outcome)
    )
    return {
        "name": display.text(call.name),
        **dict(zip(("arguments", "result"), map(display.block, texts), strict=True)),
    }


def _card(card: Card) -> tuple[str, str]:
    return display.text(card.text or card.name, display.PAGE), display.json_block(card.data)


def _html(nodes: list[Node] | list[Any]) -> SafeString:
    return format_html_join(
        "", "{}", ((_element(*n) if isinstance(n, list) else n,) for n in nodes)
    )


def _element(tag: str, attributes: dict[str, Any], *children: Any) -> SafeString:
    opening = format_html("<{}{}>", tag, format_html_join("", ' {}="{}"', attributes.items()))
    return (
        opening
        if tag in ("br", "hr")
        else format_html("{}{}</{}>", opening, _html([*children]), tag)
    )

"""The routes of ``{% chat %}``. Its stream sends the items that have changed, ready to be shown."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponseBase, JsonResponse
from pydantic import BaseModel

from chat_state.contrib.web import chat as chats
from chat_state.contrib.web import sessions, streams
from chat_state.contrib.web.encoder import Encoder, Event
from chat_state.contrib.web.markup import Node, Settled, blocks_of, blocks_of_draft
from chat_state.contrib.web.site import Visit
from chat_state.contrib.web.view import UNDER_WAY, Newer, Said, Shown, View
from chat_state.runtime.replies.content import Draft, ToolUse
from chat_state.stores.ids import digest

_NAME = "chat"
# The page then connects again, with the cookies that it has by then.
_LIFE = 300
# Under WSGI, for how long a stream waits for a queued turn to start.
_START_PATIENCE = 2.0
# At worst, Markdown is parsed whole each time, so a longer reply is sent less often.
_LEAST_PAUSE, _CHARACTERS_A_SECOND = 0.03, 50_000


class _File(BaseModel):
    name: str
    media_type: str
    url: str


class _Message(BaseModel):
    id: str
    text: str = ""
    files: chats.ShortList[_File] = []
    again: bool = False
    edit: bool = False
    fields: dict[str, Any] = {}


class _Click(BaseModel):
    id: str
    token: str


class _Stop(BaseModel):
    turn: str | None = None


def events(visit: Visit, name: str) -> HttpResponseBase:
    """Under WSGI a stream takes a thread, so there it ends when no answer is being written."""
    chat, request = visit.chat(name), visit.request
    sessions.save_only_if_changed(request)
    page = _Page(digest(chat.key), request.GET.get("seen"), isinstance(request, ASGIRequest))
    return streams.respond(visit, visit.reader(chat, visit.history_count), page)


def send(visit: Visit, name: str) -> HttpResponseBase:
    message = visit.body(_Message, _NAME)
    files = [chats.file_of(f.name, f.media_type, chats.content_of(f.url)) for f in message.files]
    incoming = chats.Incoming(message.id, message.text, files, message.fields)
    outcome = visit.chat(name).send(incoming, again=message.again, edit=message.edit)
    return JsonResponse({"outcome": outcome})


def click(visit: Visit, name: str) -> HttpResponseBase:
    pressed = visit.body(_Click, _NAME)
    return JsonResponse({"outcome": visit.chat(name).click(pressed.token, pressed.id)})


def stop(visit: Visit, name: str) -> HttpResponseBase:
    return JsonResponse({"stopped": visit.chat(name).stop(visit.body(_Stop, _NAME).turn)})


class _Sent(NamedTuple):
    item: Said | Shown | None = None
    blocks: Sequence[Node] = ()
    settled: Settled = Settled()


def _parsed(item: Said | Shown, settled: Settled) -> _Sent:
    if isinstance(item, Said):
        return _Sent(item, blocks_of(item.text, False))
    if item.is_whole or not item.draft.is_markdown:
        return _Sent(item, blocks_of(item.draft.text, item.draft.is_markdown))
    return _Sent(item, *blocks_of_draft(item.draft.text, settled))


class _Page(Encoder):
    pause = _LEAST_PAUSE
    thread_share = 0.5  # Less than other clients get, since a page polls by itself.

    def __init__(self, key: str, seen: str | None, stays_open: bool) -> None:
        """``seen`` is the tag of the view that the page has, if no turn was running in it."""
        self._key, self._seen, self._stays_open = key, seen, stays_open
        self._ends_at, self._last_ran_at = monotonic() + _LIFE, monotonic()
        self._sent: dict[str, _Sent] = {}
        self._last: View | None = None
        self._shown: View | None = None
        """All that the page has, unless words have been sent since."""
        self._status: dict[str, Any] = {}

    def events(self, view: View, newer: Newer) -> Iterator[Event]:
        states, now = view.states, monotonic()
        if is_running := "running" in states:
            self._last_ran_at = now
        is_next = "waiting" in states and "retrying" not in states
        is_starting = is_next and now < self._last_ran_at + _START_PATIENCE
        self.is_done = not (self._stays_open or is_running or is_starting) or now > self._ends_at
        if view is not self._last or not self._sent:
            self._last = view
            yield from self._whole(_with_newer(view, newer), is_running)
        elif changed := [each for r in newer.values() if (each := self._change(r, self._sent))]:
            self._shown = None
            self._pause_for(newer.values())
            yield self._event(view, changed)

    def _whole(self, view: View, is_running: bool) -> Iterator[Event]:
        """Compares each item with what the page has."""
        if view == self._shown:
            return
        self._shown = view
        self._status, tag = _status(view), "" if is_running else digest(self._key, repr(view))
        sent, self._sent = self._sent, {}
        if tag and tag == self._seen and not sent:
            return
        self._seen = None
        changed = [each for item in view.items if (each := self._change(item, sent))]
        self._pause_for(reply for reply in view.replies() if not reply.is_whole)
        order = [*self._sent] if [*self._sent] != [*sent] or not sent else None
        yield self._event(view, changed) | {"tag": tag, "order": order}

    def _event(self, view: View, changed: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "key": self._key,
            "tag": "",
            "order": None,
            "changed": changed,
            "has_earlier": view.has_earlier,
            "status": self._status,
        }

    def _pause_for(self, unfinished: Iterable[Shown]) -> None:
        length = sum(len(reply.draft.text) + len(_reasoning(reply.draft)) for reply in unfinished)
        self.pause = max(_LEAST_PAUSE, length / _CHARACTERS_A_SECOND)

    def cut(self) -> list[Event]:
        return []  # The page always connects again.

    def _change(self, item: Said | Shown, sent: dict[str, _Sent]) -> dict[str, Any] | None:
        key = f"{'user' if isinstance(item, Said) else 'bot'}:{item.id}"
        old, old_blocks, settled = sent.get(key, _Sent())
        if old == item:
            self._sent[key] = sent[key]
            return None
        self._sent[key] = _parsed(item, settled)
        blocks = self._sent[key].blocks
        pairs = enumerate(zip(old_blocks, blocks, strict=False))
        kept = next((n for n, (a, b) in pairs if a != b), min(len(old_blocks), len(blocks)))
        return {"key": key, "kept": kept, "blocks": blocks[kept:], **_details(item, old)}


def _with_newer(view: View, newer: Newer) -> View:
    items = [newer.get(item.id, item) if isinstance(item, Shown) else item for item in view.items]
    return replace(view, items=items)


def _details(item: Said | Shown, old: Said | Shown | None) -> dict[str, Any]:
    if isinstance(item, Said):
        return {"files": [file["name"] for file in item.files]}
    approval, buttons = item.approval, item.draft.buttons
    is_closed = approval and approval.state != "open"
    has_same_tools = isinstance(old, Shown) and old.draft.tools == item.draft.tools
    return {
        "is_whole": item.is_whole,
        "is_stopped": item.is_stopped,
        "score": item.score,
        "was_interrupted": item.was_interrupted,
        "reasoning": _reasoning(item.draft),
        "tools": [{"name": tool.name, "state": tool.state} for tool in item.draft.tools],
        # These may be large, so they are not sent again with each word.
        "contents": None if has_same_tools else [*map(_contents, item.draft.tools)],
        "buttons": [] if is_closed else [button._asdict() for button in buttons],
        "outcome": approval.state if approval and is_closed else None,
        "chosen": next((b.label for b in buttons if approval and b.choice == approval.choice), ""),
    }


def _contents(tool: ToolUse) -> dict[str, str]:
    """What this browser may see of a call, as text."""
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in (("arguments", tool.input), ("result", tool.output))
        if value is not None
    }


def _reasoning(draft: Draft) -> str:
    return "\n\n".join(thought.text for thought in draft.reasoning)


def _status(view: View) -> dict[str, Any]:
    """Of the current answer. ``again`` is the message that can be answered again."""
    answer = view.current_answer()
    state, turns = (view.state(answer), view.progress(answer)) if answer else ("ended", {})
    last = view.messages[-1:]
    is_last = bool(last) and view.answer_of(last[0].turn) == answer
    is_unanswered = state == "ended" and is_last and not view.replies(answer)
    return {
        "state": "unanswered" if is_unanswered else state,
        "attempt": max((each.attempt for each in turns.values()), default=0),
        "awaits_service": any(each.awaits_service for each in turns.values()),
        "stop": [turn for turn, each in turns.items() if each.can_stop and each.state in UNDER_WAY],
        "again": {"id": last[0].id, "text": last[0].text}
        if is_last and not last[0].files
        else None,
    }

"""The routes of ``{% chat %}``. Its stream sends the items that have changed, ready to be shown."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponseBase, JsonResponse
from pydantic import BaseModel

from chat_state import ToolCall
from chat_state.contrib.pages import (
    IDLE_LIFE,
    PICTURES,
    UNDER_WAY,
    Attachment,
    BotMessage,
    Encoder,
    Event,
    Incoming,
    NewerDrafts,
    Node,
    Settled,
    ShortList,
    UserMessage,
    View,
    Visit,
    WebChat,
    asked_in,
    blocks_of,
    blocks_of_draft,
    respond,
)
from chat_state.contrib.platforms import digest

_NAME = "chat"
# Under WSGI, for how long a stream waits for a queued turn to start.
_START_PATIENCE = 2.0
# At worst, Markdown is parsed whole each time, so a longer reply is sent less often.
_LEAST_PAUSE, _CHARACTERS_A_SECOND = 0.03, 50_000


class _File(BaseModel):
    url: str
    name: str | None = None
    media_type: str = ""


class _Message(BaseModel):
    id: str
    text: str = ""
    files: ShortList[_File] = []
    again: bool = False
    edit: bool = False
    fields: dict[str, Any] = {}


class _Click(BaseModel):
    id: str
    token: str


class _Stop(BaseModel):
    turn: str | None = None


def events(visit: Visit, name: str) -> HttpResponseBase:
    """Stream the changes to a chat to the widget.

    Under WSGI a stream takes a thread, so there it ends when no answer is being written.
    """
    chat, request = visit.chat(name), visit.request
    may_wait = "poll" not in request.GET
    page = _Page(chat, request.GET.get("seen"), may_wait, isinstance(request, ASGIRequest))
    return respond(visit, visit.reader(chat, visit.history_count), page)


def send(visit: Visit, name: str) -> HttpResponseBase:
    message = visit.body(_Message, _NAME)
    files = [Attachment(f.url, f.name, f.media_type) for f in message.files]
    incoming = Incoming(message.id, message.text, files, message.fields)
    chat = visit.chat(name)
    outcome = chat.send(incoming, again=message.again, edit=message.edit, only_if_safe=True)
    return JsonResponse({"outcome": outcome})


def click(visit: Visit, name: str) -> HttpResponseBase:
    pressed = visit.body(_Click, _NAME)
    return JsonResponse({"outcome": visit.chat(name).click(pressed.token, pressed.id)})


def stop(visit: Visit, name: str) -> HttpResponseBase:
    """Stop one turn, or the running turn and all waiting messages.

    The response gives back the messages that were still waiting, and so have left the chat.
    """
    chat, turn = visit.chat(name), visit.body(_Stop, _NAME).turn
    waiting = [said for said in chat.view().messages if not said.entry_id]
    stopped = chat.stop(turn)
    left = {said.id for said in chat.view().messages} if waiting else ()
    gone = [said for said in waiting if said.id not in left]
    unanswered = [{"id": s.id, "text": s.text, "files": _files(chat, s)} for s in gone]
    return JsonResponse({"stopped": stopped} | ({"unanswered": unanswered} if gone else {}))


def _files(chat: WebChat, said: UserMessage) -> list[dict[str, Any]]:
    shown = map(chat.attachments.shown, said.files)
    return [file._asdict() | {"is_picture": file.media_type in PICTURES} for file in shown]


class _Sent(NamedTuple):
    item: UserMessage | BotMessage | None = None
    blocks: Sequence[Node] = ()
    settled: Settled = Settled()
    has_failed: bool = False


def _parsed(item: UserMessage | BotMessage, settled: Settled) -> _Sent:
    if isinstance(item, UserMessage):
        return _Sent(item, blocks_of(item.text, False))
    if item.is_whole or not item.draft.is_markdown:
        return _Sent(item, blocks_of(item.draft.text, item.draft.is_markdown))
    return _Sent(item, *blocks_of_draft(item.draft.text, settled))


class _Page(Encoder):
    pause = _LEAST_PAUSE
    thread_share = 0.5  # Less than other clients get, since a page polls by itself.

    def __init__(self, chat: WebChat, seen: str | None, may_wait: bool, is_asgi: bool) -> None:
        """``seen`` is the tag of the view that the page has, if no turn was running in it.

        A page with many widgets lets only some wait, since a browser has few connections.
        """
        self._chat, self._key, self._seen = chat, digest(chat.key), seen
        self._may_wait, self._stays_open = may_wait, is_asgi
        self._failed: set[str] = set()
        """The ids of the earlier messages whose answers have failed."""
        self._ends_at, self._last_ran_at = monotonic() + IDLE_LIFE, monotonic()
        self._sent: dict[str, _Sent] = {}
        self._last: View | None = None
        self._shown: View | None = None
        """The view that the page has, or None if words have been sent since."""
        self._status: dict[str, Any] = {}

    def events(self, view: View, newer: NewerDrafts) -> Iterator[Event]:
        states, now = view.states, monotonic()
        if is_running := "running" in states:
            self._last_ran_at = now
        is_next = "waiting" in states and "retrying" not in states
        is_starting = is_next and now < self._last_ran_at + _START_PATIENCE
        has_reason = self._stays_open or is_running or is_starting
        self.is_done = not (self._may_wait and has_reason) or now > self._ends_at
        if view is not self._last or not self._sent:
            self._last = view
            yield from self._whole(_with_newer(view, newer), is_running)
        elif changed := [each for r in newer.values() if (each := self._change(r, self._sent))]:
            self._shown = None
            self._pause_for(newer.values())
            yield self._event(view, changed)

    def _whole(self, view: View, is_running: bool) -> Iterator[Event]:
        """Compare each item with what the page has, and yield an event with the changes."""
        if view == self._shown:
            return
        self._shown = view
        self._status, tag = (
            _status(self._chat, view),
            "" if is_running else digest(self._key, repr(view)),
        )
        sent, self._sent = self._sent, {}
        if tag and tag == self._seen and not sent:
            return
        self._seen, self._failed = None, _failed_earlier(view)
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

    def _pause_for(self, unfinished: Iterable[BotMessage]) -> None:
        length = sum(len(reply.draft.text) + len(reply.draft.reasoning) for reply in unfinished)
        self.pause = max(_LEAST_PAUSE, length / _CHARACTERS_A_SECOND)

    def cut(self) -> list[Event]:
        return []  # The page always connects again.

    def _change(
        self, item: UserMessage | BotMessage, sent: dict[str, _Sent]
    ) -> dict[str, Any] | None:
        key = f"{'user' if isinstance(item, UserMessage) else 'bot'}:{item.id}"
        old, old_blocks, settled, had_failed = sent.get(key, _Sent())
        has_failed = isinstance(item, UserMessage) and item.id in self._failed
        if (old, had_failed) == (item, has_failed):
            self._sent[key] = sent[key]
            return None
        self._sent[key] = _parsed(item, settled)._replace(has_failed=has_failed)
        blocks = self._sent[key].blocks
        pairs = enumerate(zip(old_blocks, blocks, strict=False))
        kept = next((n for n, (a, b) in pairs if a != b), min(len(old_blocks), len(blocks)))
        change = {"key": key, "kept": kept, "blocks": blocks[kept:], "is_stopped": item.is_stopped}
        if isinstance(item, UserMessage):
            return change | {"files": _files(self._chat, item), "has_failed": has_failed}
        return change | _details(item, old)


def _with_newer(view: View, newer: NewerDrafts) -> View:
    items = [
        newer.get(item.id, item) if isinstance(item, BotMessage) else item for item in view.items
    ]
    return replace(view, items=items)


def _failed_earlier(view: View) -> set[str]:
    """Return the id of the last message of each earlier answer that has failed.

    The status tells of the current answer.
    """
    last = {view.answer_of(said.turn): said.id for said in view.messages}
    last.pop(view.current_answer() or "", None)
    return {id_ for answer, id_ in last.items() if view.state(answer) == "failed"}


def _details(item: BotMessage, old: UserMessage | BotMessage | None) -> dict[str, Any]:
    approval, draft = item.approval, item.draft
    is_closed = approval and approval.state != "open"
    asked = asked_in(item) if approval else []
    # Nobody is asked about the calls that wait for another client to run them.
    is_for_user = not asked or any(call.is_for_user for call in asked)
    has_buttons = is_for_user and not (is_closed or (approval and approval.is_for_staff))
    before = old.draft if isinstance(old, BotMessage) else None
    cards = [{"name": c.name, "id": c.id, "data": c.data, "text": c.text} for c in draft.cards]
    return {
        "is_whole": item.is_whole,
        "is_stored": bool(item.entry_id),
        "score": item.score,
        "author": draft.author,
        "was_interrupted": item.was_interrupted,
        "reasoning": draft.reasoning,
        "tools": [{"name": call.name, "state": call.state} for call in draft.calls],
        # These may be large, so they are not sent again with each word.
        "contents": None
        if before and before.calls == draft.calls
        else [*map(_contents, draft.calls)],
        "cards": None if before and before.cards == draft.cards else cards,
        "sources": None
        if before and before.sources == draft.sources
        else [*map(vars, draft.sources)],
        "buttons": [b._asdict() for b in draft.buttons] if has_buttons else [],
        "outcome": approval.state if approval and is_closed and is_for_user else None,
        "chosen": item.chosen_label,
    }


def _contents(call: ToolCall) -> dict[str, str]:
    """What this browser may see of a call, as text."""
    error = None if call.arguments is None else call.error
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in (
            ("arguments", call.arguments),
            ("result", call.result),
            ("error", error),
        )
        if value is not None
    }


def _status(chat: WebChat, view: View) -> dict[str, Any]:
    """Return the current answer's status. ``again`` is the message that can be answered again."""
    answer = view.current_answer()
    state, turns = (view.state(answer), view.progress(answer)) if answer else ("ended", {})
    last = view.messages[-1:]
    is_last = bool(last) and view.answer_of(last[0].turn) == answer
    files = _files(chat, last[0]) if last else []
    can_repeat = is_last and all(file["url"] for file in files) and not view.is_with_staff
    can_repeat &= not any(isinstance(i, BotMessage) and i.draft.author for i in view.items[-1:])
    can_repeat = can_repeat and view.is_safe_to_replace(answer or "")
    is_unanswered = state == "ended" and is_last and view.items[-1] is last[0]
    return {
        "state": "staff" if view.is_with_staff else "unanswered" if is_unanswered else state,
        "attempt": max((each.attempt for each in turns.values()), default=0),
        "awaits_service": any(each.awaits_service for each in turns.values()),
        # The last comes first, or it would start when the one before it is stopped.
        "stop": [t for t, each in view.turns.items() if each.can_stop and each.state in UNDER_WAY][
            ::-1
        ],
        "again": {"id": last[0].id, "text": last[0].text, "files": files} if can_repeat else None,
    }

"""AG-UI's runs, for ``HttpAgent``, and the routes that CopilotKit asks of a runtime."""

import json
from collections.abc import Iterator
from importlib.metadata import version
from itertools import takewhile
from typing import Any, Literal

from django.http import HttpResponseBase, JsonResponse
from pydantic import BaseModel, Field, StrictBool

from chat_state.contrib._shared import parse
from chat_state.contrib.web import chat as chats
from chat_state.contrib.web import chat_list, streams
from chat_state.contrib.web.encoder import Event
from chat_state.contrib.web.following import (
    FAILED,
    RECONNECT,
    Buttons,
    Call,
    Find,
    Following,
    Piece,
    Text,
    pieces_of,
)
from chat_state.contrib.web.refusals import Refused
from chat_state.contrib.web.site import Visit
from chat_state.contrib.web.view import Newer, Said, Shown, State, View
from chat_state.exceptions import InvalidValue
from chat_state.stores.ids import digest

_NAME = "AG-UI"
_RUN_TTL = 24 * 3600
_DECISION = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}},
    "required": ["approved"],
}


class _Source(BaseModel):
    type: str
    value: str
    media_type: str = Field("application/octet-stream", alias="mimeType")


class _Part(BaseModel):
    text: str = ""
    source: _Source | None = None
    metadata: Any = None


class _Role(BaseModel):
    role: Any = None


class _Message(BaseModel):
    id: str
    content: str | chats.ShortList[_Part]


class _Decision(BaseModel):
    approved: StrictBool


class _Resume(BaseModel):
    id: str = Field(alias="interruptId")
    status: Literal["resolved", "cancelled"]
    payload: Any = None

    @property
    def is_approved(self) -> bool:
        return self.status == "resolved" and parse(_Decision, self.payload, _NAME).approved


class _Stop(BaseModel):
    run_id: str | None = Field(None, alias="runId")


class _Run(BaseModel):
    thread_id: str = Field(alias="threadId")
    run_id: str = Field(alias="runId", max_length=200)
    messages: list[Any] = []
    resume: chats.ShortList[_Resume] | None = None
    forwarded: Any = Field(None, alias="forwardedProps")
    context: Any = None
    state: Any = None

    @property
    def sent(self) -> dict[str, Any]:
        own = {"forwardedProps": self.forwarded, "context": self.context, "state": self.state}
        return {name: value for name, value in own.items() if value is not None}


def info(visit: Visit) -> HttpResponseBase:
    """A site has one agent under a prefix, which goes by CopilotKit's default name and its own."""
    names = ("default", visit.options.channel.name)
    agents = {name: {"name": name, "description": ""} for name in names}
    about = {"version": version("django-chat-state"), "mode": "sse", "telemetryDisabled": True}
    offered = {"list": True, "inspect": False, "mutations": False, "realtimeMetadata": False}
    return JsonResponse(about | {"agents": agents, "threadEndpoints": offered})


def threads(visit: Visit) -> HttpResponseBase:
    """The actor's chats, for CopilotKit's ``useThreads``."""
    query = visit.request.GET
    found, following = chat_list.page(visit, "", query.get("cursor", ""))
    listed = [
        {"id": chat_list.name_of(chat), "name": chat.title or None, "archived": False}
        | {"agentId": query.get("agentId", "default")}
        | {"createdAt": chat.created_at.isoformat(), "updatedAt": chat.updated_at.isoformat()}
        for chat in found
    ]
    return JsonResponse({"threads": listed, "nextCursor": following})


def run(visit: Visit, agent: str = "") -> HttpResponseBase:
    """With nothing new in it, a run reads the current answer, as after a lost connection."""
    request = visit.body(_Run, _NAME)
    chat, last = visit.chat(request.thread_id), request.messages[-1:]
    incoming = _incoming(last[0]) if last and parse(_Role, last[0], _NAME).role == "user" else None
    reader, find = visit.reader(chat), None
    if request.resume:
        reply, token = chat.asking({each.id: each.is_approved for each in request.resume})
        find = chats.answer_with(reply)
        try:
            chat.click(token, "decision")
        except Refused as refused:
            # If it is too late, the run shows what came of it. The client could run nothing else.
            if refused.status == 403:
                raise
    if incoming:
        again = isinstance(request.forwarded, dict) and request.forwarded.get("regenerate") is True
        is_changed = chat.text_of(incoming.id) not in (None, incoming.text) and not again
        # A run that is sent again, after a lost connection, has the text from before any change.
        if not (is_changed and chat.channel.store.get(_run_key(chat, request.run_id))):
            chat.send(incoming._replace(sent=request.sent), again=again, edit=is_changed)
        find = chats.answer_to(incoming.id)
    find = find or chats.current_answer(chat.view())
    _note_run(chat, request.run_id, find)
    return streams.respond(visit, reader, _Answer(find, request))


def connect(visit: Visit, agent: str) -> HttpResponseBase:
    request = visit.body(_Run, _NAME)
    chat = visit.chat(request.thread_id)
    reader = visit.reader(chat)
    return streams.respond(visit, reader, _Answer(chats.current_answer(chat.view()), request))


def stop(visit: Visit, agent: str, name: str) -> HttpResponseBase:
    chat, run_id = visit.chat(name), visit.body(_Stop, _NAME).run_id
    turn = chat.channel.store.get(_run_key(chat, run_id)) if run_id else None
    return JsonResponse({"stopped": bool(chat.stop(turn)) if turn or not run_id else False})


def _note_run(chat: chats.Chat, run_id: str, find: Find) -> None:
    """So that a Stop that names this run, in any process, ends no later one."""
    chat.channel.store.set(_run_key(chat, run_id), find(chat.view()), _RUN_TTL)


def _run_key(chat: chats.Chat, run_id: str) -> str:
    return f"chat_state:web:run:{digest(chat.channel.name, chat.key, run_id)}"


def _incoming(given: dict[str, Any]) -> chats.Incoming:
    message = parse(_Message, given, _NAME)
    parts = [_Part(text=message.content)] if isinstance(message.content, str) else message.content
    files = []
    for part in parts:
        if part.source and part.source.type != "data":
            raise InvalidValue("A file must come as data in base64. No address is fetched.")
        if part.source:
            name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
            files.append(chats.file_of(name, part.source.media_type, part.source.value))
    return chats.Incoming(message.id, "\n\n".join(part.text for part in parts if part.text), files)


def _messages(item: Said | Shown) -> Iterator[dict[str, Any]]:
    if isinstance(item, Said):
        files = {"metadata": {"files": item.files}} if item.files else {}
        yield {"id": item.id, "role": "user", "content": item.text, **files}
        return
    pieces = pieces_of([item])
    for piece in pieces:
        if isinstance(piece, Text) and piece.is_reasoning:
            yield {"id": piece.id, "role": "reasoning", "content": piece.text}
    calls = [piece for piece in pieces if isinstance(piece, Call)]
    made = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.tool.name, "arguments": json.dumps(call.input)},
        }
        for call in calls
    ]
    message = {"id": item.id, "role": "assistant", "content": item.draft.text}
    yield message | ({"toolCalls": made} if made else {})
    for call in calls:
        if (content := _result(call)) is not None:
            yield {
                "id": f"{call.id}-result",
                "role": "tool",
                "toolCallId": call.id,
                "content": content,
            }


def _result(call: Call) -> str | None:
    output, state = call.tool.output, call.tool.state
    if state == "done":
        return "" if output is None else output if isinstance(output, str) else json.dumps(output)
    return "Not approved." if state == "denied" else None


class _Answer(Following):
    """A run starts from the server's history, which replaces whatever the client had."""

    def __init__(self, find: Find, request: _Run) -> None:
        super().__init__(find)
        self._run = {"threadId": request.thread_id, "runId": request.run_id}
        self._has_started, self._open_message, self._open_reasoning = False, "", ""
        self._open_calls: dict[str, Call] = {}
        """Those whose arguments are not sent yet, since an approval's question may show them."""

    def events(self, view: View, newer: Newer) -> Iterator[Event]:
        if not self._has_started:
            self._has_started = True
            yield {"type": "RUN_STARTED", **self._run}
        yield from super().events(view, newer)

    def begin(self, view: View, answer: str | None) -> Iterator[Event]:
        """Whole replies go into the snapshot, which also keeps them in their order."""
        replies = view.replies(answer) if answer else []
        self.sent = pieces_of(takewhile(lambda reply: reply.is_whole, replies))
        sent = {piece.reply for piece in self.sent}
        unfinished = (each for each in view.replies() if not each.is_whole)
        unsent = {each.id for each in (*unfinished, *replies)} - sent
        messages = [
            each for item in view.items if item.id not in unsent for each in _messages(item)
        ]
        yield {"type": "MESSAGES_SNAPSHOT", "messages": messages}

    def change(self, old: Piece | None, new: Piece) -> Iterator[Event]:
        if old is None:
            yield from self._end_reasoning()
        if isinstance(new, Buttons):
            yield {"type": "CUSTOM", "name": "buttons", "value": [b._asdict() for b in new.buttons]}
        elif isinstance(new, Call):
            yield from self._call(new, is_new=old is None)
        else:
            delta = new.text[len(old.text) :] if isinstance(old, Text) else new.text
            if new.is_reasoning:
                yield from self._start_reasoning(new.id)
                yield {"type": "REASONING_MESSAGE_CONTENT", "messageId": new.id, "delta": delta}
            else:
                yield from self._start_message(new.reply)
                yield {"type": "TEXT_MESSAGE_CONTENT", "messageId": new.reply, "delta": delta}

    def _call(self, call: Call, *, is_new: bool) -> Iterator[Event]:
        which, content = {"toolCallId": call.id}, _result(call)
        if is_new:
            yield from self._start_message(call.reply)
            made = {"toolCallName": call.tool.name, "parentMessageId": call.reply}
            yield {"type": "TOOL_CALL_START", **which, **made}
        if is_new or call.id in self._open_calls:
            self._open_calls[call.id] = call
            if call.tool.input is not None or call.approval or content is not None:
                yield from self._end_call(call.id)
        if content is not None:
            result = {"messageId": f"{call.id}-result", "content": content, "role": "tool"}
            yield {"type": "TOOL_CALL_RESULT", **which, **result}

    def take_back(self, view: View, answer: str | None) -> Iterator[Event]:
        yield from self._end_all()
        yield from self.begin(view, answer)

    def cut(self) -> Iterator[Event]:
        yield {"type": "RUN_ERROR", "message": RECONNECT, "code": "reconnect"}

    def end(self, view: View, state: State, pieces: list[Piece]) -> Iterator[Event]:
        yield from self._end_all()
        if state == "failed":
            yield from self.begin(view, None)
            yield {"type": "RUN_ERROR", "message": FAILED, "code": "failed"}
            return
        outcome: dict[str, Any] = {"type": "cancelled" if state == "stopped" else "success"}
        if calls := chats.open_calls(pieces):
            texts = {reply.id: reply.draft.text for reply in view.replies()}
            asked = {"reason": "tool_call", "responseSchema": _DECISION}
            interrupts = [
                {"id": call.id, "toolCallId": call.id, "message": texts[call.reply], **asked}
                for call in calls
            ]
            outcome = {"type": "interrupt", "interrupts": interrupts}
        yield {"type": "RUN_FINISHED", **self._run, "outcome": outcome}

    def _end_all(self) -> Iterator[Event]:
        yield from self._end_reasoning()
        for id_ in [*self._open_calls]:
            yield from self._end_call(id_)
        yield from self._end_message()

    def _end_call(self, id_: str) -> Iterator[Event]:
        arguments = json.dumps(self._open_calls.pop(id_).input)
        yield {"type": "TOOL_CALL_ARGS", "toolCallId": id_, "delta": arguments}
        yield {"type": "TOOL_CALL_END", "toolCallId": id_}

    def _start_reasoning(self, id_: str) -> Iterator[Event]:
        if self._open_reasoning != id_:
            self._open_reasoning = id_
            yield {"type": "REASONING_START", "messageId": id_}
            yield {"type": "REASONING_MESSAGE_START", "messageId": id_, "role": "reasoning"}

    def _end_reasoning(self) -> Iterator[Event]:
        if self._open_reasoning:
            yield {"type": "REASONING_MESSAGE_END", "messageId": self._open_reasoning}
            yield {"type": "REASONING_END", "messageId": self._open_reasoning}
        self._open_reasoning = ""

    def _start_message(self, id_: str) -> Iterator[Event]:
        if self._open_message != id_:
            yield from self._end_message()
            self._open_message = id_
            yield {"type": "TEXT_MESSAGE_START", "messageId": id_, "role": "assistant"}

    def _end_message(self) -> Iterator[Event]:
        if self._open_message:
            yield {"type": "TEXT_MESSAGE_END", "messageId": self._open_message}
        self._open_message = ""

"""The AI SDK's UI messages, and their stream, for ``useChat`` of versions 6 and 7."""

from collections.abc import Iterator
from typing import Any, Literal

from django.http import HttpResponse, HttpResponseBase, JsonResponse
from pydantic import BaseModel, Field, StrictBool

from chat_state.contrib._shared import parse
from chat_state.contrib.web import chat as chats
from chat_state.contrib.web import streams
from chat_state.contrib.web.encoder import Event
from chat_state.contrib.web.feed import Reader
from chat_state.contrib.web.following import (
    FAILED,
    RECONNECT,
    Buttons,
    Call,
    Following,
    Piece,
    Text,
    pieces_of,
)
from chat_state.contrib.web.site import Visit
from chat_state.contrib.web.view import UNDER_WAY, Said, State, View
from chat_state.exceptions import InvalidValue

_NAME = "AI SDK"


class _Decision(BaseModel):
    id: str
    approved: StrictBool | None = None


class _Part(BaseModel):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    media_type: str = Field("application/octet-stream", alias="mediaType")
    state: str | None = None
    approval: _Decision | None = None


class _Message(BaseModel):
    id: str
    role: Literal["user", "assistant"]
    parts: chats.ShortList[_Part]
    metadata: Any = None


class _Stop(BaseModel):
    message_id: str | None = Field(None, alias="messageId")


class _Request(_Stop, extra="allow"):
    id: str
    messages: list[Any] = Field(min_length=1)
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"


def send(visit: Visit) -> HttpResponseBase:
    request = visit.body(_Request, _NAME)
    chat, again = visit.chat(request.id), request.trigger == "regenerate-message"
    objects = (each for each in request.messages if isinstance(each, dict))
    named = (each for each in objects if each.get("id") == request.message_id)
    message = parse(_Message, next(named, request.messages[-1]), _NAME)
    reader = visit.reader(chat)
    if message.role == "assistant":
        return _respond(visit, reader, _decide(chat, message))
    edit = request.message_id == message.id and not again
    text = "\n\n".join(part.text for part in message.parts if part.type == "text")
    files = [
        chats.file_of(part.filename, part.media_type, chats.content_of(part.url))
        for part in message.parts
        if part.type == "file"
    ]
    metadata = {} if message.metadata is None else {"metadata": message.metadata}
    sent = (request.model_extra or {}) | metadata
    chat.send(chats.Incoming(message.id, text, files, sent), again=again, edit=edit)
    return _respond(visit, reader, _Answer(chats.answer_to(message.id)))


def _decide(chat: chats.Chat, message: _Message) -> "_Answer":
    given = (part.approval for part in message.parts if part.state == "approval-responded")
    decisions = {each.id: bool(each.approved) for each in given if each}
    if not decisions:
        raise InvalidValue("The request has no new message of the user's, and no decision.")
    reply, token = chat.asking(decisions)
    view = chat.view()
    earlier = view.replies(view.answer_of(reply.turn))
    until = next((n for n, each in enumerate(earlier) if each.id == reply.id), -1)
    sent = pieces_of([*earlier[: max(until, 0)], reply])
    chat.click(token, "decision")
    # The client has all of it up to the question, whatever has happened since.
    asked = (
        piece._replace(tool=piece.tool._replace(state="waiting"))
        if isinstance(piece, Call) and piece.id in decisions
        else piece
        for piece in sent
    )
    return _Answer(chats.answer_with(reply), asked)


def resume(visit: Visit, name: str) -> HttpResponseBase:
    """One that has ended is replayed too: after a 204, a client takes a cut answer for whole."""
    chat = visit.chat(name)
    reader, view = visit.reader(chat), chat.view()
    if view.current_answer() is None:
        return HttpResponse(status=204)
    return _respond(visit, reader, _Answer(chats.current_answer(view)))


def stop(visit: Visit, name: str) -> HttpResponseBase:
    chat, named = visit.chat(name), visit.body(_Stop, _NAME).message_id
    said = chat.view().said(named) if named else None
    return JsonResponse({"stopped": chat.stop(said.turn if said else named)})


def messages(visit: Visit, name: str) -> HttpResponseBase:
    """Without the replies of a turn that is under way, which ``resume`` gives."""
    view, found = visit.chat(name).view(visit.history_count), dict[str, Any]()
    for item in view.items:
        if isinstance(item, Said):
            found[item.id] = _user_message(item)
        elif item.turn not in view.turns or view.turns[item.turn].state not in UNDER_WAY:
            if (answer := view.answer_of(item.turn)) not in found:
                metadata = _metadata(view.state(answer))
                found[answer] = {"id": answer, "role": "assistant", "parts": [], **metadata}
            found[answer]["parts"] += map(_part, pieces_of([item]))
            if item.score:
                found[answer].setdefault("metadata", {})["score"] = item.score
    return JsonResponse([*found.values()], safe=False)


def _respond(visit: Visit, reader: Reader, answer: "_Answer") -> HttpResponseBase:
    response = streams.respond(visit, reader, answer)
    response["X-Vercel-AI-UI-Message-Stream"] = "v1"
    return response


def _user_message(said: Said) -> dict[str, Any]:
    parts = [{"type": "data-file", "data": file} for file in said.files]
    parts += [{"type": "text", "text": said.text}] if said.text else []
    return {"id": said.id, "role": "user", "parts": parts}


def _metadata(state: State, key: str = "metadata") -> dict[str, Any]:
    return {key: {"state": state}} if state in ("stopped", "failed") else {}


def _kind(piece: Text) -> str:
    return "reasoning" if piece.is_reasoning else "text"


def _part(piece: Piece) -> dict[str, Any]:
    if isinstance(piece, Text):
        return {"type": _kind(piece), "text": piece.text, "state": "done"}
    if isinstance(piece, Buttons):
        return {
            "type": "data-buttons",
            "id": piece.id,
            "data": [b._asdict() for b in piece.buttons],
        }
    tool = piece.tool
    part = {"type": f"tool-{tool.name}", "toolCallId": tool.id, "input": piece.input}
    part |= {"providerExecuted": True, "state": _STATES[tool.state]}
    if tool.state == "waiting":
        part["approval"] = {"id": tool.id}
    elif tool.state == "denied" or (piece.approval and tool.state == "done"):
        part["approval"] = {"id": tool.id, "approved": tool.state == "done"}
    return part | ({"output": tool.output} if tool.state == "done" else {})


_STATES = {
    "running": "input-available",
    "waiting": "approval-requested",
    "done": "output-available",
    "denied": "output-denied",
}


class _Answer(Following):
    _open_text: Text | None = None

    def begin(self, view: View, answer: str | None) -> Iterator[Event]:
        yield {"type": "start", "messageId": answer} if answer else {"type": "start"}

    def change(self, old: Piece | None, new: Piece) -> Iterator[Event]:
        if old is None:
            yield from self._end_text()
        if isinstance(new, Buttons):
            yield _part(new)
        elif isinstance(new, Call):
            yield from self._call(old if isinstance(old, Call) else None, new)
        else:
            if not (self._open_text and self._open_text.id == new.id):
                self._open_text = new
                yield {"type": f"{_kind(new)}-start", "id": new.id}
            delta = new.text[len(old.text) :] if isinstance(old, Text) else new.text
            yield {"type": f"{_kind(new)}-delta", "id": new.id, "delta": delta}

    def _call(self, old: Call | None, new: Call) -> Iterator[Event]:
        tool, which = new.tool, {"toolCallId": new.id}
        ours = which | {"providerExecuted": True}
        if old is None or old.input != new.input:  # An approval's question shows the arguments.
            yield {
                "type": "tool-input-available",
                **ours,
                "toolName": tool.name,
                "input": new.input,
            }
        if new.approval and not (old and old.approval) and tool.state in ("waiting", "denied"):
            yield {"type": "tool-approval-request", **which, "approvalId": new.id}
        if tool.state == "done":
            yield {"type": "tool-output-available", **ours, "output": tool.output}
        elif tool.state == "denied":
            yield {"type": "tool-output-denied", **which}

    def take_back(self, view: View, answer: str | None) -> Iterator[Event]:
        """Version 6 has no event for that. Both replace the message when they resume."""
        self.is_done = True
        return self.cut()

    def cut(self) -> Iterator[Event]:
        yield {"type": "error", "errorText": RECONNECT}

    def end(self, view: View, state: State, pieces: list[Piece]) -> Iterator[Event]:
        yield from self._end_text()
        if state == "failed":
            yield {"type": "error", "errorText": FAILED}
        else:
            yield {"type": "finish", **_metadata(state, "messageMetadata")}
        yield "[DONE]"

    def _end_text(self) -> Iterator[Event]:
        if self._open_text:
            yield {"type": f"{_kind(self._open_text)}-end", "id": self._open_text.id}
        self._open_text = None

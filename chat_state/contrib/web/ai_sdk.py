"""The AI SDK's UI messages, and their stream, for ``useChat`` of versions 6 and 7."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from django.http import HttpResponse, HttpResponseBase, JsonResponse
from pydantic import BaseModel, Field, StrictBool

from chat_state import Card
from chat_state.contrib.pages import (
    FAILED,
    RECONNECT,
    STOPPED,
    UNDER_WAY,
    AnswerPiece,
    Answers,
    AppendOnlyEncoder,
    Attachment,
    BotMessage,
    Buttons,
    CallPiece,
    Event,
    Extra,
    Incoming,
    Reader,
    ShortList,
    State,
    Text,
    UserMessage,
    View,
    Visit,
    WebChat,
    answer_to,
    answer_with,
    current_answer,
    pieces_of,
    respond,
)
from chat_state.contrib.platforms import parse
from chat_state.contrib.web.offered import offered_tools
from chat_state.exceptions import InvalidValue

_NAME = "AI SDK"


class _Decision(BaseModel):
    id: str
    approved: StrictBool | None = None
    reason: str | None = None


class _Part(BaseModel):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    media_type: str = Field("application/octet-stream", alias="mediaType")
    state: str | None = None
    approval: _Decision | None = None
    call_id: str = Field("", alias="toolCallId")
    is_ours: bool | None = Field(None, alias="providerExecuted")
    output: Any = None
    error: str | None = Field(None, alias="errorText")


class _Message(BaseModel):
    id: str
    role: Literal["user", "assistant"]
    parts: ShortList[_Part]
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
        Attachment(part.url, part.filename, part.media_type)
        for part in message.parts
        if part.type == "file"
    ]
    metadata = {} if message.metadata is None else {"metadata": message.metadata}
    sent = (request.model_extra or {}) | metadata
    tools = offered_tools(_tools_in(sent.get("tools")), _NAME)
    chat.send(Incoming(message.id, text, files, sent, tools), again=again, edit=edit)
    return _respond(visit, reader, _Answer(answer_to(message.id)))


def _tools_in(given: object) -> list[Any]:
    """Return the client's tools as a list. assistant-ui sends them as an object, by name.

    A site's own field that is called "tools" is left alone.
    """
    named = given.items() if isinstance(given, dict) else ()
    return [
        tool | {"name": name}
        for name, tool in named
        if isinstance(tool, dict) and "parameters" in tool
    ]


def _decide(chat: WebChat, message: _Message) -> "_Answer":
    given = (part.approval for part in message.parts if part.state == "approval-responded")
    results = {
        part.call_id: {"result": part.output}
        if part.state == "output-available"
        else {"error": part.error or ""}
        for part in message.parts
        if part.state in ("output-available", "output-error") and not part.is_ours
    }
    decisions = {
        each.id: {"approved": bool(each.approved)}
        | ({"reason": each.reason} if each.reason else {})
        for each in filter(None, given)
    }
    answers = Answers(decisions, results)
    if not any(answers):
        raise InvalidValue("The request has no new message of the user's, and no decision.")
    reply = chat.asking(answers)
    view = chat.view()
    earlier = view.replies(view.answer_of(reply.turn))
    until = next((n for n, each in enumerate(earlier) if each.id == reply.id), -1)
    sent = pieces_of([*earlier[: max(until, 0)], reply])
    chat.answer(reply, answers)
    # The client has all of it up to the question, whatever has happened since.
    asked = (
        piece._replace(tool=replace(piece.tool, state="waiting", result=None, error=None))
        if isinstance(piece, CallPiece) and piece.approval and piece.reply == reply.id
        else piece
        for piece in sent
    )
    return _Answer(answer_with(reply), asked)


def resume(visit: Visit, name: str) -> HttpResponseBase:
    """Stream the current answer from its start, or return 204 if there is none.

    An answer that has ended is replayed too: after a 204, a client takes a cut answer for whole.
    """
    chat = visit.chat(name)
    reader, view = visit.reader(chat), chat.view()
    if view.current_answer() is None:
        return HttpResponse(status=204)
    return _respond(visit, reader, _Answer(current_answer(view)))


def stop(visit: Visit, name: str) -> HttpResponseBase:
    chat, named = visit.chat(name), visit.body(_Stop, _NAME).message_id
    said = chat.view().user_message(named) if named else None
    return JsonResponse({"stopped": chat.stop(said.turn if said else named)})


def messages(visit: Visit, name: str) -> HttpResponseBase:
    """Return the history, without the replies of a turn under way, which ``resume`` gives."""
    chat = visit.chat(name)
    view, found = chat.view(visit.history_count), dict[str, Any]()

    def answer_message(turn: str) -> dict[str, Any]:
        answer = view.answer_of(turn)
        new = {"id": answer, "role": "assistant", "parts": [], **_metadata(view.state(answer))}
        message: dict[str, Any] = found.setdefault(answer, new)
        return message

    pieces: dict[str, list[AnswerPiece]] = {}
    last_of_turn = {said.turn: said for said in view.messages}
    for item in view.items:
        if isinstance(item, UserMessage):
            found[item.id] = _user_message(item, chat)
            if last_of_turn[item.turn] is item and _metadata(view.state(view.answer_of(item.turn))):
                answer_message(item.turn)
        elif item.turn not in view.turns or view.turns[item.turn].state not in UNDER_WAY:
            message = answer_message(item.turn)
            message["parts"] += _parts(item, pieces.setdefault(message["id"], []))
            if item.draft.author:
                message.setdefault("metadata", {})["author"] = item.draft.author
            if item.score:
                message.setdefault("metadata", {})["score"] = item.score
    # The SDK takes no message that has no part.
    whole = [each | {"parts": each["parts"] or [{"type": "step-start"}]} for each in found.values()]
    return JsonResponse(whole, safe=False)


def _respond(visit: Visit, reader: Reader, answer: "_Answer") -> HttpResponseBase:
    response = respond(visit, reader, answer)
    response["X-Vercel-AI-UI-Message-Stream"] = "v1"
    return response


def file_part(file: Attachment) -> dict[str, Any]:
    if not file.url:
        return {"type": "data-file", "data": {"name": file.name, "media_type": file.media_type}}
    return {"type": "file", "url": file.url, "filename": file.name, "mediaType": file.media_type}


def _user_message(said: UserMessage, chat: WebChat) -> dict[str, Any]:
    parts = [file_part(chat.attachments.shown(file)) for file in said.files]
    parts += [{"type": "text", "text": said.text}] if said.text else []
    return {"id": said.id, "role": "user", "parts": parts}


def _metadata(state: State, key: str = "metadata") -> dict[str, Any]:
    return {key: {"state": state}} if state in ("stopped", "failed") else {}


def _kind(piece: Text) -> str:
    return "reasoning" if piece.is_reasoning else "text"


def _starts_step(piece: AnswerPiece, before: Sequence[AnswerPiece]) -> bool:
    """Whether a piece is a reply's first call, and a call of an earlier reply is still running.

    The SDK sends a decision only when no call of the last step is running.
    """
    if not isinstance(piece, CallPiece):
        return False
    last = next((each for each in reversed(before) if isinstance(each, CallPiece)), piece)
    running = (each for each in before if isinstance(each, CallPiece) and each.is_running)
    return last.reply != piece.reply and any(running)


def _parts(reply: BotMessage, before: list[AnswerPiece]) -> Iterator[dict[str, Any]]:
    """Yield a reply's parts, and add its pieces to those of the replies ``before`` it."""
    for piece in pieces_of([reply]):
        if _starts_step(piece, before):
            yield {"type": "step-start"}
        before.append(piece)
        yield _part(piece)


def _part(piece: AnswerPiece) -> dict[str, Any]:
    if isinstance(piece, Text):
        return {"type": _kind(piece), "text": piece.text, "state": "done"}
    if isinstance(piece, Buttons):
        return {
            "type": "data-buttons",
            "id": piece.id,
            "data": [b._asdict() for b in piece.buttons],
        }
    if isinstance(piece, Extra):
        if isinstance(extra := piece.part, Card):
            return {"type": f"data-{extra.name}", "id": extra.id or piece.id, "data": extra.data}
        title = {"title": extra.title} if extra.title else {}
        return {"type": "source-url", "sourceId": piece.id, "url": extra.url, **title}
    tool = piece.tool
    part = {"type": f"tool-{tool.name}", "toolCallId": tool.id, "input": piece.input}
    state = "input-available" if piece.is_for_client else _STATES[tool.state]
    part |= {"providerExecuted": not piece.is_for_client, "state": state}
    if state == "approval-requested":
        part["approval"] = {"id": tool.id}
    elif tool.state == "denied" or (piece.is_for_user and tool.state in ("done", "failed")):
        part["approval"] = {"id": tool.id, "approved": tool.state != "denied"}
    return part | _outcome(piece)


def _outcome(call: CallPiece) -> dict[str, Any]:
    if call.tool.state in ("failed", "stopped"):
        return {"errorText": STOPPED if call.tool.error is None else call.tool.error}
    return {"output": call.tool.result} if call.tool.state == "done" else {}


_STATES = {
    "running": "input-available",
    "waiting": "approval-requested",
    "done": "output-available",
    "failed": "output-error",
    "stopped": "output-error",
    "denied": "output-denied",
}


class _Answer(AppendOnlyEncoder):
    _open_text: Text | None = None

    def begin(self, view: View, answer: str | None) -> Iterator[Event]:
        yield {"type": "start", "messageId": answer} if answer else {"type": "start"}

    def change(self, old: AnswerPiece | None, new: AnswerPiece) -> Iterator[Event]:
        if old is None:
            yield from self._end_text()
            if _starts_step(new, self.sent[:-1]):
                yield {"type": "start-step"}
        if isinstance(new, Buttons | Extra):
            yield _part(new)
        elif isinstance(new, CallPiece):
            yield from self._call(old if isinstance(old, CallPiece) else None, new)
        else:
            if not (self._open_text and self._open_text.id == new.id):
                self._open_text = new
                yield {"type": f"{_kind(new)}-start", "id": new.id}
            delta = new.text[len(old.text) :] if isinstance(old, Text) else new.text
            yield {"type": f"{_kind(new)}-delta", "id": new.id, "delta": delta}

    def _call(self, old: CallPiece | None, new: CallPiece) -> Iterator[Event]:
        tool, which = new.tool, {"toolCallId": new.id}
        ours = which | {"providerExecuted": not new.is_for_client}
        # The SDK would post a decision again and again if its call stayed "approval-responded".
        is_decided = old and new.is_for_user and new.is_running and not old.is_running
        # An approval's question can show arguments that were hidden before.
        if old is None or is_decided or old.input != new.input:
            yield {
                "type": "tool-input-available",
                **ours,
                "toolName": tool.name,
                "input": new.input,
            }
        if new.is_for_user and not (old and old.approval) and tool.state in ("waiting", "denied"):
            yield {"type": "tool-approval-request", **which, "approvalId": new.id}
        if outcome := _outcome(new):
            yield {"type": f"tool-{_STATES[tool.state]}", **ours, **outcome}
        elif tool.state == "denied":
            yield {"type": "tool-output-denied", **which}

    def take_back(self, view: View, answer: str | None) -> Iterator[Event]:
        """End the stream, since version 6 has no event that takes an answer back.

        Both versions replace the message when they resume.
        """
        self.is_done = True
        return self.cut()

    def cut(self) -> Iterator[Event]:
        yield {"type": "error", "errorText": RECONNECT}

    def end(self, view: View, state: State, pieces: list[AnswerPiece]) -> Iterator[Event]:
        yield from self._end_text()
        if state == "failed":
            yield {"type": "message-metadata", **_metadata(state, "messageMetadata")}
            yield {"type": "error", "errorText": FAILED}
        else:
            yield {"type": "finish", **_metadata(state, "messageMetadata")}
        yield "[DONE]"

    def _end_text(self) -> Iterator[Event]:
        if self._open_text:
            yield {"type": f"{_kind(self._open_text)}-end", "id": self._open_text.id}
        self._open_text = None

"""A conversation as AG-UI's messages, and an answer as its events."""

import json
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from chat_state import Card, File
from chat_state.contrib.pages import (
    FAILED,
    RECONNECT,
    STOPPED,
    AnswerPiece,
    AppendOnlyEncoder,
    Attachment,
    BotMessage,
    Buttons,
    CallPiece,
    Event,
    Extra,
    FindAnswer,
    NewerDrafts,
    State,
    Text,
    UserMessage,
    View,
    WebChat,
    open_calls,
    pieces_of,
)

_DECISION = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}
# Without this, a snapshot that has no activity leaves the client's cards and sources standing.
_ALL_ACTIVITIES = {"@ag-ui/client": {"authoritativeActivityTypes": None}}
_MEDIA = ("image", "audio", "video")


def _user_message(said: UserMessage, shown: Callable[[File], Attachment]) -> dict[str, Any]:
    message: dict[str, Any] = {"id": said.id, "role": "user", "content": said.text}
    files = [*map(shown, said.files)]
    if files:
        message["metadata"] = {
            "files": [{"name": f.name, "media_type": f.media_type} for f in files]
        }
    if kept := [_file_part(file) for file in files if file.url]:
        message["content"] = [{"type": "text", "text": said.text}] * bool(said.text) + kept
    return message


def _file_part(file: Attachment) -> dict[str, Any]:
    kind = file.media_type.partition("/")[0]
    return {
        "type": kind if kind in _MEDIA else "document",
        "source": {"type": "url", "value": file.url, "mimeType": file.media_type},
        "metadata": {"filename": file.name},
    }


def _messages(reply: BotMessage) -> Iterator[dict[str, Any]]:
    pieces = pieces_of([reply])
    for piece in pieces:
        if isinstance(piece, Text) and piece.is_reasoning:
            yield {"id": piece.id, "role": "reasoning", "content": piece.text}
    calls = [piece for piece in pieces if isinstance(piece, CallPiece)]
    made = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.tool.name, "arguments": json.dumps(call.input)},
        }
        for call in calls
    ]
    message = {"id": reply.id, "role": "assistant", "content": reply.draft.signed_text}
    message |= {"name": reply.draft.author} if reply.draft.author else {}
    yield message | ({"toolCalls": made} if made else {})
    for call in calls:
        if (content := _result(call)) is not None:
            result = {"id": f"{call.id}-result", "role": "tool", "toolCallId": call.id}
            yield result | {"content": content} | ({"error": content} if call.tool.error else {})
    for piece in pieces:
        if isinstance(piece, Extra):
            yield {"id": piece.id, "role": "activity", **_activity(piece)}


def _activity(extra: Extra) -> dict[str, Any]:
    """Return a card or a source as an AG-UI activity, whose content has to be an object."""
    if isinstance(part := extra.part, Card):
        content = part.data if isinstance(part.data, dict) else {"value": part.data}
        return {"activityType": part.name, "content": content}
    return {"activityType": "source", "content": {"url": part.url, "title": part.title}}


def _result(call: CallPiece) -> str | None:
    result, state = call.tool.result, call.tool.state
    if state == "done":
        return "" if result is None else result if isinstance(result, str) else json.dumps(result)
    return {
        "denied": "Not approved.",
        "stopped": STOPPED,
        "failed": f"Error: {call.tool.error or ''}",
    }.get(state)


class Answer(AppendOnlyEncoder):
    """Encodes one answer as the events of an AG-UI run.

    A run starts from the server's history, which replaces whatever the client had.
    """

    def __init__(self, find: FindAnswer, chat: WebChat, run: dict[str, str]) -> None:
        """``run`` has the AG-UI run's ``threadId`` and ``runId``."""
        super().__init__(find)
        self._run, self._shown_file = run, chat.attachments.shown
        self._has_started, self._open_message, self._open_reasoning = False, "", ""
        self._open_calls: dict[str, CallPiece] = {}
        """Calls whose arguments are not sent yet, since an approval's question may show them."""

    def events(self, view: View, newer: NewerDrafts) -> Iterator[Event]:
        if not self._has_started:
            self._has_started = True
            yield {"type": "RUN_STARTED", **self._run}
        yield from super().events(view, newer)

    def begin(self, view: View, answer: str | None) -> Iterator[Event]:
        """Send the history as a snapshot.

        The answer's whole replies go into it too, which keeps them in their order.
        """
        replies = view.replies(answer) if answer else []
        self.sent = pieces_of(takewhile(lambda reply: reply.is_whole, replies))
        sent = {piece.reply for piece in self.sent}
        unfinished = (each for each in view.replies() if not each.is_whole)
        unsent = {each.id for each in (*unfinished, *replies)} - sent
        messages: list[dict[str, Any]] = []
        for item in view.items:
            if isinstance(item, UserMessage):
                messages.append(_user_message(item, self._shown_file))
            elif item.id not in unsent:
                messages += _messages(item)
        yield {"type": "MESSAGES_SNAPSHOT", "messages": messages, "metadata": _ALL_ACTIVITIES}

    def change(self, old: AnswerPiece | None, new: AnswerPiece) -> Iterator[Event]:
        if old is None:
            yield from self._end_reasoning()
        if isinstance(new, Buttons):
            yield {"type": "CUSTOM", "name": "buttons", "value": [b._asdict() for b in new.buttons]}
        elif isinstance(new, Extra):
            if old is None:  # After its reply's message, as in a snapshot.
                yield from self._start_message(new.reply)
            yield {"type": "ACTIVITY_SNAPSHOT", "messageId": new.id, **_activity(new)}
        elif isinstance(new, CallPiece):
            yield from self._call(new, is_new=old is None)
        else:
            delta = new.text[len(old.text) :] if isinstance(old, Text) else new.text
            if new.is_reasoning:
                yield from self._start_reasoning(new.id)
                yield {"type": "REASONING_MESSAGE_CONTENT", "messageId": new.id, "delta": delta}
            else:
                yield from self._start_message(new.reply)
                yield {"type": "TEXT_MESSAGE_CONTENT", "messageId": new.reply, "delta": delta}

    def _call(self, call: CallPiece, *, is_new: bool) -> Iterator[Event]:
        which, content = {"toolCallId": call.id}, _result(call)
        if is_new:
            yield from self._start_message(call.reply)
            made = {"toolCallName": call.tool.name, "parentMessageId": call.reply}
            yield {"type": "TOOL_CALL_START", **which, **made}
        if is_new or call.id in self._open_calls:
            self._open_calls[call.id] = call
            if call.tool.arguments is not None or call.approval or content is not None:
                yield from self._end_call(call.id)
        if content is not None:
            result = {"messageId": f"{call.id}-result", "content": content, "role": "tool"}
            yield {"type": "TOOL_CALL_RESULT", **which, **result}

    def take_back(self, view: View, answer: str | None) -> Iterator[Event]:
        yield from self._end_all()
        yield from self.begin(view, answer)

    def cut(self) -> Iterator[Event]:
        yield {"type": "RUN_ERROR", "message": RECONNECT, "code": "reconnect"}

    def end(self, view: View, state: State, pieces: list[AnswerPiece]) -> Iterator[Event]:
        yield from self._end_all()
        if state == "failed":
            yield from self.begin(view, None)
            if any(isinstance(piece, CallPiece) and piece.is_for_user for piece in pieces):
                # A client sends nothing but its decision again until a run has finished.
                yield {"type": "RUN_FINISHED", **self._run, "outcome": {"type": "cancelled"}}
                yield {"type": "RUN_STARTED", **self._run}
            yield {"type": "RUN_ERROR", "message": FAILED, "code": "failed"}
            return
        outcome: dict[str, Any] = {"type": "cancelled" if state == "stopped" else "success"}
        if calls := [call for call in open_calls(pieces) if call.is_for_user]:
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

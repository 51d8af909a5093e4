"""AG-UI's runs, for ``HttpAgent``, and the routes that CopilotKit asks of a runtime."""

import json
from contextlib import suppress
from importlib.metadata import version
from itertools import islice, takewhile
from typing import Any, Literal

from django.http import HttpResponse, HttpResponseBase, JsonResponse
from pydantic import BaseModel, Field, StrictBool

from chat_state.contrib.pages import (
    Answers,
    Attachment,
    FindAnswer,
    Incoming,
    Refused,
    ShortList,
    Visit,
    WebChat,
    answer_to,
    answer_with,
    asked_in,
    chats_of,
    current_answer,
    name_of,
    open_calls,
    pieces_of,
    respond,
)
from chat_state.contrib.platforms import parse, store_key
from chat_state.contrib.web.ag_ui_events import Answer
from chat_state.contrib.web.offered import offered_tools
from chat_state.exceptions import InvalidValue

_NAME = "AG-UI"
_RUN_TTL = 24 * 3600
_MOST_NEW_MESSAGES = 50
# A client's own instructions, which are not to be trusted, and so are passed over.
_INSTRUCTIONS = ("developer", "system")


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
    content: str | ShortList[_Part]


class _Result(BaseModel):
    call_id: str = Field(alias="toolCallId")
    content: Any = None
    error: str | None = None


class _Decision(BaseModel):
    approved: StrictBool
    reason: str | None = None


class _Resume(BaseModel):
    id: str = Field(alias="interruptId")
    status: Literal["resolved", "cancelled"]
    payload: Any = None

    @property
    def decision(self) -> dict[str, Any]:
        given = self.payload if self.status == "resolved" else {"approved": False}
        return parse(_Decision, given, _NAME).model_dump(exclude_none=True)


class _Stop(BaseModel):
    run_id: str | None = Field(None, alias="runId")


class _Run(BaseModel):
    thread_id: str = Field(alias="threadId")
    run_id: str = Field(alias="runId", max_length=200)
    messages: list[Any] = []
    resume: ShortList[_Resume] | None = None
    forwarded: Any = Field(None, alias="forwardedProps")
    tools: list[Any] | None = None
    context: Any = None
    state: Any = None

    @property
    def sent(self) -> dict[str, Any]:
        own = {"forwardedProps": self.forwarded, "context": self.context, "state": self.state}
        return {name: value for name, value in own.items() if value is not None}

    @property
    def ids(self) -> dict[str, str]:
        return {"threadId": self.thread_id, "runId": self.run_id}

    def option(self, name: str) -> Any:
        return self.forwarded.get(name) if isinstance(self.forwarded, dict) else None

    @property
    def asks_for_suggestions(self) -> bool:
        """Whether the run is CopilotKit's ``useConfigureSuggestions``, in a thread it makes up."""
        forced = {"type": "function", "function": {"name": "copilotkitSuggest"}}
        return bool(self.option("toolChoice") == forced)

    def last_user_messages(self) -> list[Any]:
        """Return the user's messages that no message of the server's follows, oldest first."""
        roles = ((parse(_Role, each, _NAME).role, each) for each in reversed(self.messages))
        last = takewhile(lambda each: each[0] in ("user", *_INSTRUCTIONS), roles)
        found = [
            message for role, message in islice(last, _MOST_NEW_MESSAGES + 1) if role == "user"
        ]
        if len(found) > _MOST_NEW_MESSAGES:
            raise Refused(413, f"A run may have {_MOST_NEW_MESSAGES} new messages.")
        return found[::-1]


def info(visit: Visit) -> HttpResponseBase:
    """Describe the runtime to CopilotKit.

    A site has one agent under a prefix, which goes by CopilotKit's default name and by the
    channel's.
    """
    names = ("default", visit.options.channel.name)
    agents = {name: {"name": name, "description": ""} for name in names}
    about = {"version": version("django-chat-state"), "mode": "sse", "telemetryDisabled": True}
    offered = {"list": True, "inspect": False, "mutations": False, "realtimeMetadata": False}
    return JsonResponse(about | {"agents": agents, "threadEndpoints": offered})


def threads(visit: Visit) -> HttpResponseBase:
    """The actor's chats, for CopilotKit's ``useThreads``."""
    query = visit.request.GET
    found, following = chats_of(visit, "", query.get("cursor", ""))
    listed = [
        {"id": name_of(chat), "name": chat.title or None, "archived": False}
        | {"agentId": query.get("agentId", "default")}
        | {"createdAt": chat.created_at.isoformat(), "updatedAt": chat.updated_at.isoformat()}
        for chat in found
    ]
    return JsonResponse({"threads": listed, "nextCursor": following})


def run(visit: Visit, agent: str = "") -> HttpResponseBase:
    """Take a run's new messages, decisions and results, and stream the answer.

    A run with nothing new in it reads the current answer, as after a lost connection.
    """
    request = visit.body(_Run, _NAME)
    if request.asks_for_suggestions:
        return _empty_run(request)
    chat, given = visit.chat(request.thread_id), request.last_user_messages()
    tools = offered_tools(request.tools or [], _NAME)
    new = [_incoming(each)._replace(sent=request.sent, tools=tools) for each in given]
    reader = visit.reader(chat)
    find = _answer_calls(chat, request)
    for incoming in new[:-1]:
        _send_if_unknown(chat, incoming)
    if new:
        find = _send_last(chat, request, new[-1])
    find = find or current_answer(chat.view())
    _note_run(chat, request.run_id, find)
    return respond(visit, reader, Answer(find, chat, request.ids))


def _empty_run(request: _Run) -> HttpResponse:
    events = ({"type": kind, **request.ids} for kind in ("RUN_STARTED", "RUN_FINISHED"))
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    return HttpResponse(body, content_type="text/event-stream")


def _answer_calls(chat: WebChat, request: _Run) -> FindAnswer | None:
    """Answer waiting calls with the run's decisions and its client's results.

    Return the function that finds the answer to stream, or None if no call is answered.
    """
    decisions = {each.id: each.decision for each in request.resume or ()}
    answers = Answers(decisions, _results(chat, request))
    if not any(answers):
        return None
    reply = chat.asking(answers)
    if not decisions and any(call.is_for_user for call in asked_in(reply)):
        return None  # The run that has the decisions will have these results too.
    try:
        chat.answer(reply, answers)
    except Refused as refused:
        # If it is too late, the run shows what came of it. The client could run nothing else.
        if refused.status == 403:
            raise
    return answer_with(reply)


def _results(chat: WebChat, request: _Run) -> dict[str, dict[str, Any]]:
    given = [m for m in request.messages if isinstance(m, dict) and m.get("role") == "tool"]
    if not (given and request.tools):
        return {}
    waiting = [c.id for c in open_calls(pieces_of(chat.view().replies())) if c.is_for_client]
    results = (parse(_Result, each, _NAME) for each in given if each.get("toolCallId") in waiting)
    return {r.call_id: {"error": r.error} if r.error else {"result": r.content} for r in results}


def _send_if_unknown(chat: WebChat, incoming: Incoming) -> None:
    """Send an earlier message of a run, and ignore a refusal of its content.

    A client keeps a refused message and sends it again. That must not block later ones.
    """
    try:
        with suppress(InvalidValue):
            chat.send(incoming)
    except Refused as refused:
        if refused.status not in (409, 410, 413):
            raise


def _send_last(chat: WebChat, request: _Run, incoming: Incoming) -> FindAnswer:
    again, replaces = request.option("regenerate") is True, request.option("replaces")
    if isinstance(replaces, str):
        incoming = incoming._replace(id=replaces)
    is_changed = chat.text_of(incoming.id) not in (None, incoming.text) and not again
    # A run that is sent again, after a lost connection, has the text from before any change.
    if not (is_changed and chat.channel.store.get(_run_key(chat, request.run_id))):
        chat.send(incoming, again=again, edit=is_changed)
    return answer_to(incoming.id)


def connect(visit: Visit, agent: str) -> HttpResponseBase:
    request = visit.body(_Run, _NAME)
    chat = visit.chat(request.thread_id)
    reader = visit.reader(chat)
    answer = Answer(current_answer(chat.view()), chat, request.ids)
    return respond(visit, reader, answer)


def stop(visit: Visit, agent: str, name: str) -> HttpResponseBase:
    chat, run_id = visit.chat(name), visit.body(_Stop, _NAME).run_id
    turn = chat.channel.store.get(_run_key(chat, run_id)) if run_id else None
    return JsonResponse({"stopped": bool(chat.stop(turn)) if turn or not run_id else False})


def _note_run(chat: WebChat, run_id: str, find: FindAnswer) -> None:
    """Store which answer a run follows.

    Then a Stop that names this run, in any process, ends no later one.
    """
    chat.channel.store.set(_run_key(chat, run_id), find(chat.view()), _RUN_TTL)


def _run_key(chat: WebChat, run_id: str) -> str:
    return store_key("web:run", chat.channel.name, chat.key, run_id)


def _incoming(given: dict[str, Any]) -> Incoming:
    message = parse(_Message, given, _NAME)
    parts = [_Part(text=message.content)] if isinstance(message.content, str) else message.content
    files = [_attachment(part.source, part.metadata) for part in parts if part.source]
    return Incoming(message.id, "\n\n".join(part.text for part in parts if part.text), files)


def _attachment(source: _Source, metadata: Any) -> Attachment:
    name = metadata.get("filename") if isinstance(metadata, dict) else None
    url = f"data:;base64,{source.value}" if source.type == "data" else source.value
    return Attachment(url, name if isinstance(name, str) else None, source.media_type)

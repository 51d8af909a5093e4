"""A scripted model: a few rules, and no AI. It stands in unless AGENT_MODEL is set."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from itertools import takewhile
from typing import Any

from django.conf import settings
from pydantic_ai import ModelHTTPError, ModelMessage, ModelRequest, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

attempt = ContextVar("attempt", default=1)
"""Of the turn, by which the script fails twice and then recovers."""

_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_ORDER = r"(?<![\w$.-])(\d[\d-]{0,30})(?![\w.-]*\w)"
_FILE = re.compile(r"\[They sent .([^\n]*). \([^\n]*Its text follows\.\]\n(.*)", re.DOTALL)
_HELLO = """Hello! I am a **scripted model**, with no AI. Set `AGENT_MODEL` for a real one.

| Say | I will |
|---|---|
| Refund order 42 | ask for approval, and pay once |
| Track order 42 | show a card and a source |
| Remind me in 5 seconds | set a timer |
| What was in my file? | read a text file that you attached earlier |
| I want a person | put you into the admin's Inbox |
| Tell me a story | take my time |"""
_STORY = """## The parcel

1. It left the shop on **Monday**, with a label and high hopes.
2. On Tuesday the van broke down, and the driver's phone did too.
3. On Wednesday it was scanned twice, and still counted as *one* parcel.
4. On Thursday the depot lost its power, and went on from where it had stopped.
5. On Friday it rang your bell, once.

> Reload the page or press Stop while I write this, and nothing is lost.

The end."""


async def _respond(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[Any]:
    requests = takewhile(lambda each: isinstance(each, ModelRequest), reversed(messages))
    parts = [part for request in [*requests][::-1] for part in request.parts]
    said = [_words(part.content) for part in parts if isinstance(part, UserPromptPart)]
    results = [str(part.content) for part in parts if isinstance(part, ToolReturnPart)]
    await asyncio.sleep(settings.THINKING_SECONDS)
    if "overloaded" in " ".join(said).lower() and attempt.get() < 3:
        raise ModelHTTPError(529, "scripted")
    if calls := [call for text in said for call in _calls(text.lower())]:
        yield _as_deltas(calls, len(messages))
        return
    answer = _answer(said, _files(messages)) if said else "\n\n".join(results) or "Sorry?"
    for word in re.findall(r"\s*\S+", answer):
        yield word
        await asyncio.sleep(settings.THINKING_SECONDS / 8)


def _words(content: Any) -> str:
    items = [content] if isinstance(content, str) else content
    words = " ".join(
        item.partition(" Its text follows.")[0] for item in items if isinstance(item, str)
    )
    return re.sub(r"<@\w+>|(?<!\S)@\w+", "", words).strip()


def _files(messages: list[ModelMessage]) -> list[tuple[str, str]]:
    """The name and the text of each text file that the model has been given."""
    prompts = (p.content for each in messages for p in each.parts if isinstance(p, UserPromptPart))
    texts = (item for content in prompts if not isinstance(content, str) for item in content)
    found = (_FILE.fullmatch(text) for text in texts if isinstance(text, str))
    return [(each[1], each[2]) for each in found if each]


def _calls(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for tool in ("refund", "track"):
        if tool in text:
            named = re.findall(rf"(?:\border\W*(?:(?:no|number)\W*)?|#){_ORDER}", text)
            alone = re.findall(rf"\b{tool}\s+{_ORDER}\W*$", text)
            yield from ((tool, {"order": order}) for order in dict.fromkeys(named or alone))
    if re.search(r"\b(a person|a human)\b", text):
        yield "ask_for_person", {"reason": "The customer has asked for a person."}
    if "remind" in text:
        for count, unit in re.findall(rf"\b(\d{{1,3}}) ?({'|'.join(_UNITS)})", text):
            yield "remind", {"seconds": int(count) * _UNITS[unit]}


def _as_deltas(calls: list[tuple[str, dict[str, Any]]], place: int) -> DeltaToolCalls:
    return {
        number: DeltaToolCall(name, json.dumps(arguments), tool_call_id=f"call-{place}-{number}")
        for number, (name, arguments) in enumerate(calls)
    }


def _answer(said: list[str], files: list[tuple[str, str]]) -> str:
    text = " ".join(said).lower()
    if "my file" in text or (files and "[they sent" in text):
        return _about_file(*files[-1]) if files else "Attach a text or CSV file first, with **+**."
    if "overloaded" in text:
        return f"I was, but attempt {attempt.get()} got through."
    if "refund" in text:
        return "Which order? Say, for example, *Refund order 42*."
    if "remind" in text:
        return "When? Say, for example, *Remind me in 10 minutes*."
    if "story" in text:
        return _STORY
    if re.match(r"(hi|hello|hey|/start)\b", text):
        return _HELLO
    quotes = " and ".join(f"\u201c{each[:200]}\u201d" for each in said)
    return f"You said {quotes}. I am only a script, so that is all that I can make of it."


def _about_file(name: str, text: str) -> str:
    lines = text.splitlines()
    start = "\n".join(f"    {line[:200]}" for line in lines[:3])
    return f"{name} has {len(lines)} line{'s' * (len(lines) != 1)}. It starts:\n\n{start}"


model = FunctionModel(stream_function=_respond, model_name="scripted")

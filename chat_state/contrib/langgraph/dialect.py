"""LangChain's messages and errors."""

from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

from langchain_core.exceptions import ModelRefusalError
from langchain_core.messages import BaseMessage, messages_from_dict
from langgraph.errors import GraphRecursionError, InvalidUpdateError
from pydantic_core import to_jsonable_python

from chat_state.contrib.agents import (
    Call,
    Dialect,
    RequestedCall,
    Result,
    as_text,
    call_of,
    file_name,
)
from chat_state.contrib.langgraph import middleware

_FILES = ("image", "image_url", "file", "audio", "input_audio", "video", "document")


def dump(message: BaseMessage) -> dict[str, Any]:
    """Return a message as JSON, without a tool's artifact, which no model is sent."""
    fields = {name: value for name, value in message if name != "artifact"}
    kept = {name: value for name, value in fields.items() if value or name == "content"}
    kept["type"] = "ai" if message.type == "AIMessageChunk" else message.type
    as_json: dict[str, Any] = to_jsonable_python(kept, bytes_mode="base64", fallback=str)
    return as_json


def load(messages: list[Any]) -> list[BaseMessage]:
    """Build LangChain's messages from JSON.

    A message with no id gets one from its content, so that its id is the same in every attempt.
    """
    taken, repeats, with_ids = set[str](), Counter[str](), []
    for message in messages:
        id_ = first = message.get("id") or sha256(as_text(message).encode()).hexdigest()[:16]
        while id_ in taken:  # A reducer would merge two that have one id.
            repeats[first] += 1
            id_ = f"{first}-{repeats[first] + 1}"
        taken.add(id_)
        with_ids.append(message | {"id": id_})
    return messages_from_dict([{"type": each["type"], "data": each} for each in with_ids])


def starts_with(items: list[Any], history: list[BaseMessage]) -> bool:
    """Whether a list starts with messages that have the ids of the history's, in their order."""
    pairs = zip(items, history, strict=False)
    is_long_enough = 0 < len(history) <= len(items)
    return is_long_enough and all(isinstance(m, BaseMessage) and m.id == old.id for m, old in pairs)


def _blocks(message: Any, kind: str) -> list[Any]:
    """Return a message's blocks of one kind, in LangChain's standard form for any provider."""
    return [block for block in load([message])[0].content_blocks if block["type"] == kind]


class Messages(Dialect):
    name = "langgraph"
    final_errors = (GraphRecursionError, InvalidUpdateError, *middleware.LIMIT_ERRORS)
    guard_errors = (ModelRefusalError, *middleware.GUARD_ERRORS)

    def is_prompt(self, message: Any) -> bool:
        return bool(message["type"] == "human")

    def without_summary(self, message: Any) -> Any:
        blocks = message["content"] if isinstance(message["content"], list) else []
        kept = [b for b in blocks if not (isinstance(b, dict) and b.get("type") == "compaction")]
        if kept == blocks:
            return message
        return message | {"content": kept} if kept or message.get("tool_calls") else None

    def message(self, role: str, content: Any) -> Any:
        return {"type": "human" if role == "user" else "ai", "content": content}

    def with_id(self, message: Any, id_: str) -> Any:
        return message | {"id": id_}

    def text(self, words: str) -> Any:
        return {"type": "text", "text": words}

    def file(self, name: str, media_type: str, base64: str) -> Any:
        if media_type.startswith("image/"):
            return {"type": "image", "base64": base64, "mime_type": media_type}
        return {"type": "file", "base64": base64, "mime_type": media_type, "filename": name}

    def words_in(self, response: Any) -> str:
        return "".join(block["text"] for block in _blocks(response, "text"))

    def thoughts_in(self, response: Any) -> list[str]:
        return [block.get("reasoning", "") for block in _blocks(response, "reasoning")]

    def sources_in(self, response: Any) -> list[tuple[str, str]]:
        notes = (n for block in _blocks(response, "text") for n in block.get("annotations") or ())
        return [(note["url"], note.get("title") or "") for note in notes if note.get("url")]

    def split(self, message: Any) -> Iterator[Any]:
        content = self.with_file_names(message["content"])
        if message["type"] == "tool":
            fields = {"outcome": "failed"} if message.get("status") == "error" else {}
            yield Result(message["tool_call_id"], content, fields)
        else:
            yield message | {"content": content}

    def calls_in(self, message: Any) -> list[RequestedCall]:
        valid, broken = message.get("tool_calls", ()), message.get("invalid_tool_calls", ())
        return [
            *(RequestedCall(each["id"], Call(each["name"], each["args"]), each) for each in valid),
            *(
                RequestedCall(each["id"], call_of(each["name"] or "", each["args"]), each)
                for each in broken
            ),
        ]

    def result_messages(self, results: list[tuple[RequestedCall, Result]]) -> list[Any]:
        return [
            {
                "type": "tool",
                "name": asked.call.name,
                "tool_call_id": asked.id,
                "content": result.value
                if isinstance(result.value, list)
                else as_text(result.value),
                "status": "error" if result.has_failed else "success",
            }
            for asked, result in results
        ]

    def with_file_names(self, content: Any) -> Any:
        return [*map(self._named, content)] if isinstance(content, list) else content

    def _named(self, block: Any) -> Any:
        if not (isinstance(block, dict) and block.get("type") in _FILES):
            return block
        address = block.get("image_url") or block.get("url")
        address = address.get("url") if isinstance(address, dict) else address
        return self.text(file_name(block.get("mime_type") or block["type"], address))

"""The SDK's items and errors."""

from collections.abc import Iterator
from typing import Any

from agents import exceptions
from agents.run_internal.items import drop_orphan_function_calls

from chat_state.contrib.agents import Dialect, RequestedCall, Result, as_text, call_of, file_name

POP = "pop"
"""A marker stored instead of an entry's items. It hides the item before it."""
_TEXTS, _FILES = (
    ("text", "input_text"),
    ("image", "file", "input_image", "input_file", "input_audio"),
)
_TRIPWIRES = (
    exceptions.InputGuardrailTripwireTriggered,
    exceptions.OutputGuardrailTripwireTriggered,
)


def paired(items: list[Any]) -> list[Any]:
    """Drop the items that an API would refuse: half of a call, or reasoning that leads nowhere."""
    everywhere = set(range(len(items)))
    kept = drop_orphan_function_calls(
        items, output_pruning_indexes=everywhere, preserve_pending_async_calls=True
    )
    whole: list[Any] = []
    for item in reversed(kept):
        if item.get("type") != "reasoning" or (whole and whole[-1].get("role") != "user"):
            whole.append(item)
    return whole[::-1]


def _is_part(content: Any) -> bool:
    return isinstance(content, dict) and content.get("type") in _TEXTS + _FILES


class Items(Dialect):
    name = "openai_agents"
    final_errors = (
        exceptions.MaxTurnsExceeded,
        exceptions.ModelBehaviorError,
        exceptions.ToolInputGuardrailTripwireTriggered,
        exceptions.ToolOutputGuardrailTripwireTriggered,
    )
    guard_errors = (*_TRIPWIRES, exceptions.ModelRefusalError)
    stop_errors = _TRIPWIRES
    invalid_call_errors = (exceptions.ModelBehaviorError,)

    def is_prompt(self, message: Any) -> bool:
        return bool(message.get("role") == "user")

    def without_summary(self, message: Any) -> Any:
        return None if message.get("type") == "compaction" else message

    def message(self, role: str, content: Any) -> Any:
        return {"role": role, "content": content}

    def text(self, words: str) -> Any:
        return {"type": "input_text", "text": words}

    def file(self, name: str, media_type: str, base64: str) -> Any:
        data = f"data:{media_type};base64,{base64}"
        if media_type.startswith("image/"):
            return {"type": "input_image", "image_url": data, "detail": "auto"}
        return {"type": "input_file", "filename": name, "file_data": data}

    def words_in(self, response: Any) -> str:
        content = response.get("content") if response.get("type") == "message" else None
        return "".join(part.get("text", "") for part in content or ())

    def thoughts_in(self, response: Any) -> list[str]:
        if response.get("type") != "reasoning":
            return []
        parts = (*(response.get("summary") or ()), *(response.get("content") or ()))
        return [part.get("text", "") for part in parts]

    def sources_in(self, response: Any) -> list[tuple[str, str]]:
        content = response.get("content") if response.get("type") == "message" else None
        notes = (each for part in content or () for each in part.get("annotations") or ())
        return [(n["url"], n.get("title") or "") for n in notes if n.get("type") == "url_citation"]

    def split(self, message: Any) -> Iterator[Any]:
        if (kind := message.get("type")) == "function_call_output":
            yield Result(message["call_id"], self.with_file_names(message["output"]))
        elif kind == "mcp_approval_response":
            yield Result(message["approval_request_id"], message["approve"])
        elif kind == "image_generation_call":
            yield message | {"result": None}
        elif self.is_prompt(message):
            yield message | {"content": self.with_file_names(message["content"])}
        else:
            yield message

    def calls_in(self, message: Any) -> list[RequestedCall]:
        if message == POP or message.get("type") not in ("function_call", "mcp_approval_request"):
            return []
        call = call_of(message["name"], message["arguments"])
        return [
            RequestedCall(
                message.get("call_id") or message["id"], call, message, bool(message.get("async"))
            )
        ]

    def result_messages(self, results: list[tuple[RequestedCall, Result]]) -> list[Any]:
        return [self._answer(asked, result.value) for asked, result in results]

    def _answer(self, asked: RequestedCall, value: Any) -> dict[str, Any]:
        if asked.native["type"] == "mcp_approval_request":
            answer = {"approve": value is True} | (
                {"reason": value} if isinstance(value, str) else {}
            )
            return {"type": "mcp_approval_response", "approval_request_id": asked.id, **answer}
        is_parts = value and isinstance(value, list) and all(map(_is_part, value))
        output = {"call_id": asked.id, "output": value if is_parts else as_text(value)}
        caller = {"caller": asked.native["caller"]} if asked.native.get("caller") else {}
        return {**output, "type": "function_call_output", **caller}

    def with_file_names(self, content: Any) -> Any:
        parts = [content] if _is_part(content) else content
        if not (isinstance(parts, list) and all(map(_is_part, parts))):
            return content
        return [{"type": "input_text", "text": self._text_of(part)} for part in parts]

    def _text_of(self, part: dict[str, Any]) -> str:
        if part["type"] in _TEXTS:
            return str(part["text"])
        address = part.get("filename") or part.get("image_url") or part.get("file_url")
        return file_name(part["type"].removeprefix("input_"), address)

    def prepare_history(self, messages: list[Any]) -> list[Any]:
        items: list[Any] = []
        for message in messages:
            if message == POP:
                items = paired(items)[:-1]
            else:
                items.append(message)
        return paired(items)

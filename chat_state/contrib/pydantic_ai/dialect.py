"""pydantic-ai's messages and errors."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai import ModelMessage, ModelMessagesTypeAdapter
from pydantic_ai.durable_exec import NON_RETRYABLE_ERRORS
from pydantic_ai.exceptions import ContentFilterError, RunCancelled, ToolRetriesExceeded

from chat_state.contrib.agents import Dialect, RequestedCall, Result, call_of, file_name

_FILES = ("binary", "image-url", "audio-url", "video-url", "document-url", "uploaded-file")
_RESULTS = ("tool-return", "retry-prompt")
_RESULT_FIELDS = ("outcome", "retry", "tool_kind", "metadata")
_CONVERSATION = ("user-prompt", "retry-prompt", "retry-feedback", "compaction")
_AVAILABILITY = ("tool-availability-delta", "capability-load-delta")
"""With ``_CONVERSATION``, the parts of a request that are kept. Others hold the instructions."""


def dump(messages: Sequence[ModelMessage]) -> Any:
    return ModelMessagesTypeAdapter.dump_python(list(messages), mode="json")


def load(messages: Any) -> list[Any]:
    return ModelMessagesTypeAdapter.validate_python(messages)


def fields_of(part: Any) -> dict[str, Any]:
    """Return the fields of a tool's result part that are kept beside its content."""
    fields = {name: part[name] for name in _RESULT_FIELDS if part.get(name) is not None}
    return {"outcome": "retried"} | fields


class Messages(Dialect):
    name = "pydantic_ai"
    final_errors = (*NON_RETRYABLE_ERRORS, RunCancelled)
    guard_errors = (ContentFilterError,)
    stop_errors = (RunCancelled,)
    invalid_call_errors = (ToolRetriesExceeded,)

    def is_prompt(self, message: Any) -> bool:
        return all(part["part_kind"] == "user-prompt" for part in message["parts"])

    def without_summary(self, message: Any) -> Any:
        parts = [part for part in message["parts"] if part["part_kind"] != "compaction"]
        return message | {"parts": parts} if parts or not message["parts"] else None

    def message(self, role: str, content: Any) -> Any:
        kind, part_kind = ("request", "user-prompt") if role == "user" else ("response", "text")
        return {"kind": kind, "parts": [{"part_kind": part_kind, "content": content}]}

    def text(self, words: str) -> Any:
        return words

    def file(self, name: str, media_type: str, base64: str) -> Any:
        return {"kind": "binary", "media_type": media_type, "data": base64}

    def words_in(self, response: Any) -> str:
        return "".join(part["content"] for part in response["parts"] if part["part_kind"] == "text")

    def thoughts_in(self, response: Any) -> list[str]:
        return [part["content"] for part in response["parts"] if part["part_kind"] == "thinking"]

    def sources_in(self, response: Any) -> list[tuple[str, str]]:
        citations = (each for part in response["parts"] for each in part.get("citations") or ())
        pages = (s for each in citations for s in each["sources"] if s["kind"] == "web")
        return [(page["url"], page["title"] or "") for page in pages]

    def split(self, message: Any) -> Iterator[Any]:
        parts = []
        for part in message["parts"]:
            if part["part_kind"] in _RESULTS and part.get("tool_name"):
                yield Result(
                    part["tool_call_id"], self.with_file_names(part["content"]), fields_of(part)
                )
            elif part["part_kind"] == "file":
                parts.append(
                    {"part_kind": "text", "content": self.with_file_names(part["content"])}
                )
            elif part["part_kind"] == "user-prompt":
                parts.append(part | {"content": self.with_file_names(part["content"])})
            elif (
                message["kind"] == "response" or part["part_kind"] in _CONVERSATION + _AVAILABILITY
            ):
                parts.append(part)
        if parts:
            yield {k: v for k, v in message.items() if k != "instructions"} | {"parts": parts}

    def calls_in(self, message: Any) -> list[RequestedCall]:
        return [
            RequestedCall(part["tool_call_id"], call_of(part["tool_name"], part["args"]), part)
            for part in message["parts"]
            if part["part_kind"] == "tool-call"
        ]

    def result_messages(self, results: list[tuple[RequestedCall, Result]]) -> list[Any]:
        parts = [
            {"part_kind": "tool-return", "tool_name": asked.call.name, "tool_call_id": asked.id}
            | {"content": result.value, **result.fields}
            for asked, result in results
        ]
        return [{"kind": "request", "parts": parts}]

    def with_file_names(self, content: Any) -> Any:
        if isinstance(content, list):
            return [self.with_file_names(each) for each in content]
        if not isinstance(content, dict):
            return content
        if content.get("kind") in _FILES and content.keys() & {"media_type", "url", "file_id"}:
            return file_name(content.get("media_type") or "file", content.get("url"))
        return {key: self.with_file_names(value) for key, value in content.items()}

    def tool_record_of_0_2(self, stored: Any) -> dict[str, Any]:
        part, *extra = stored[0]["parts"]
        files = {"files": extra[0]["content"]} if extra and extra[0]["content"] else {}
        return {"result": part["content"], "fields": fields_of(part)} | files

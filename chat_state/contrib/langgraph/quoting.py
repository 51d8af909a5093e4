"""Tells which of a graph's writes may copy the conversation's words. Any unknown write may."""

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langgraph.constants import START
from langgraph.types import Send

from chat_state.contrib.langgraph.dialect import Messages
from chat_state.contrib.langgraph.shape import OUTPUT

# The run's input, its questions and its answer, and LangGraph's and LangChain's own signals.
_HARMLESS = (START, OUTPUT, "__interrupt__", "__error__", "__error_source_node__", "jump_to")
_DIALECT = Messages()


def may_quote(channel: str, value: Any, history: list[BaseMessage]) -> bool:
    """Whether writing ``value`` to a channel of the outermost graph may copy from ``history``."""
    if channel == "messages":
        return not _only_adds_to(history, value if isinstance(value, list) else [value])
    if isinstance(value, Send):
        return not (isinstance(value.arg, list) and all(map(_is_tool_call, value.arg)))
    return not (channel in _HARMLESS or channel.startswith("join:") or _has_no_text(value))


def _only_adds_to(history: list[BaseMessage], written: list[Any]) -> bool:
    """Whether the messages after the history are all new answers, calls and results."""
    rest = written[len(history) :] if written[: len(history)] == history else written
    try:
        messages = convert_to_messages(rest)
    except (NotImplementedError, ValueError):  # Only the graph's own reducer understands them.
        return False
    earlier = {each.id for each in history}
    return all(
        isinstance(each, AIMessage | ToolMessage)
        and each.id not in earlier
        and not _DIALECT.has_summary({"content": each.content})
        for each in messages
    )


def _is_tool_call(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "tool_call"


def _has_no_text(value: Any) -> bool:
    if isinstance(value, list | dict | str):
        return not value or (isinstance(value, list) and all(map(_has_no_text, value)))
    return value is None or isinstance(value, int | float)

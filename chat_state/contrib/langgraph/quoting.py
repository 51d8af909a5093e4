"""Tells which of a graph's writes may copy the conversation's words. Any unknown write may."""

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langgraph.constants import START
from langgraph.types import Command, Send

from chat_state.contrib.langgraph.dialect import Messages
from chat_state.contrib.langgraph.shape import OUTPUT

_HARMLESS = (
    *(START, "__interrupt__", OUTPUT),  # The run's input, its questions and its answer.
    *("__error__", "__error_source_node__", "jump_to"),
    *("thread_tool_call_count", "run_tool_call_count"),  # Those of ToolCallLimitMiddleware.
)
_DIALECT = Messages()


def may_quote(channel: str, value: Any, history: list[BaseMessage]) -> bool:
    """Whether writing ``value`` to a channel of the outermost graph may copy from ``history``."""
    if channel == "messages":
        return not _only_adds_to(history, value if isinstance(value, list) else [value])
    if isinstance(value, Send):
        return not (isinstance(value.arg, list) and all(map(_is_tool_call, value.arg)))
    return not (channel in _HARMLESS or channel.startswith("join:") or _has_no_text(value))


def outcome_may_quote(outcome: Any, history: list[BaseMessage]) -> bool:
    """Whether a tool call's outcome may copy from ``history``, beyond what its result says."""
    if isinstance(outcome, list):
        return any(outcome_may_quote(each, history) for each in outcome)
    if not (isinstance(outcome, Command) and isinstance(update := outcome.update or {}, dict)):
        return not isinstance(outcome, ToolMessage)
    goes_by_name = isinstance(outcome.goto, str) or not outcome.goto
    return not goes_by_name or any(may_quote(*write, history) for write in update.items())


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

"""What a run needs to know of LangChain's middleware, which need not be installed."""

from collections.abc import Collection, Iterator, Mapping
from importlib.util import find_spec
from types import FunctionType, MethodType
from typing import Any

from langchain_core.messages import BaseMessage

# These run after a model, and leave its words alone.
_HARMLESS = ("HumanInTheLoopMiddleware", "ModelCallLimit", "ToolCallLimit", "TodoListMiddleware")
_BLOCKED = "[A message that was blocked.]"
LIMIT_ERRORS: tuple[type[Exception], ...] = ()
GUARD_ERRORS: tuple[type[Exception], ...] = ()
_REDACTORS: tuple[type, ...] = ()

if find_spec("langchain"):
    from langchain.agents.middleware import PIIDetectionError, PIIMiddleware
    from langchain.agents.middleware.model_call_limit import ModelCallLimitExceededError
    from langchain.agents.middleware.tool_call_limit import ToolCallLimitExceededError

    LIMIT_ERRORS = ModelCallLimitExceededError, ToolCallLimitExceededError
    GUARD_ERRORS, _REDACTORS = (PIIDetectionError,), (PIIMiddleware,)


def leaves_words_alone(name: str, node: Any) -> bool:
    """Whether a node is a middleware's that can neither refuse nor change a model's answer."""
    checks_only_input = bool(redactor := _redactor_of(node)) and not redactor.apply_to_output
    return checks_only_input or name.startswith(_HARMLESS) or name.endswith(".before_model")


def redactors_in(nodes: Mapping[str, Any]) -> list[Any]:
    """Return each ``PIIMiddleware`` that checks what these nodes' model is sent, in order."""
    before_model = (node for name, node in nodes.items() if name.endswith(".before_model"))
    return [*filter(None, map(_redactor_of, before_model))]


def redacted(redactors: list[Any], message: BaseMessage) -> BaseMessage:
    """Return a user's message as these would pass it on to the model.

    One that they would refuse gets the text ``_BLOCKED``.
    """
    for redactor in redactors:
        try:
            update = redactor.before_model({"messages": [message]}, None) or {}
        except GUARD_ERRORS:
            return message.model_copy(update={"content": _BLOCKED})
        [message] = update.get("messages", [message])
    return message


def without_blocked(
    redactors: list[Any], messages: list[BaseMessage], spared: Collection[str | None]
) -> list[BaseMessage]:
    """Give each message that these would refuse the text ``_BLOCKED``, unless it is spared."""
    if not any(redactor.strategy == "block" for redactor in redactors):
        return messages
    checked = (each if each.id in spared else redacted(redactors, each) for each in messages)
    pairs = zip(messages, checked, strict=True)
    return [new if new.content == _BLOCKED else old for old, new in pairs]


def _redactor_of(node: Any) -> Any:
    """Return the ``PIIMiddleware`` whose hook a node is, or None. A subclass could do anything."""
    owner = getattr(getattr(node, "func", None), "__self__", None)
    return owner if type(owner) in _REDACTORS else None


def wraps_with_a_judge(node: Any) -> bool:
    """Whether middleware around a node's model could change the response."""
    return any(map(_may_change_response, _middleware_in(node)))


def _middleware_in(node: Any) -> Iterator[Any]:
    """Yield the middleware that wraps the model of a ``create_agent`` node.

    ``create_agent`` keeps the middleware that wraps its model only in its node's closures.
    """
    function = getattr(node, "afunc", None)
    is_agents = getattr(function, "__qualname__", "").startswith("create_agent.")
    found, seen = [function] * is_agents, set[int]()
    for each in found:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, MethodType) and hasattr(each.__self__, "awrap_model_call"):
            yield each.__self__
        elif isinstance(each, FunctionType):
            found += map(_contents, each.__closure__ or ())
        elif isinstance(each, list | tuple):
            found += each


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable was never set.
        return None


def _may_change_response(middleware: Any) -> bool:
    """Whether a middleware could change a model's response.

    LangChain's own only choose, retry or prompt the model.
    """
    hooks = type(middleware).awrap_model_call, type(middleware).wrap_model_call
    return any(
        not hook.__module__.startswith("langchain") or hook.__qualname__.startswith("wrap_model_")
        for hook in hooks
    )

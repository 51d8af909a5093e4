"""Finds out whether any code of the user's can refuse or change a run's output."""

from collections.abc import Sequence
from typing import Any

from pydantic_ai import RunContext, TextOutput
from pydantic_ai.capabilities import (
    AbstractCapability,
    Hooks,
    RaiseContentFilterError,
    WrapperCapability,
)

_OUTPUT_HOOKS = (
    "after_model_request",
    "wrap_model_request",
    "before_output_validate",
    "after_output_validate",
    "wrap_output_validate",
    "before_output_process",
    "after_output_process",
    "wrap_output_process",
    "after_run",
    "wrap_run",
)
# The capabilities of these packages use the hooks above only to delegate, trace, retry or record.
_TRUSTED_PACKAGES = ("pydantic_ai.", "chat_state.")


def has_output_guardrails(ctx: RunContext[Any], output_type: object) -> bool:
    """Whether a validator, a text output function or a capability could change or refuse output.

    ``output_type`` is the run's own, if it was given one.
    """
    agent: Any = ctx.agent
    return (
        bool(agent._output_validators)
        or _has_text_function(output_type or agent.output_type)
        or (ctx.root_capability is not None and _judges_output(ctx.root_capability))
    )


def _has_text_function(output_type: object) -> bool:
    if isinstance(output_type, Sequence) and not isinstance(output_type, str):
        return any(map(_has_text_function, output_type))
    return isinstance(output_type, TextOutput)


def _judges_output(root: AbstractCapability[Any]) -> bool:
    found: list[AbstractCapability[Any]] = []
    root.apply(found.append)
    return any(
        _has_output_hook(each)
        or (isinstance(each, WrapperCapability) and _judges_output(each.wrapped))
        for each in found
    )


def _has_output_hook(capability: AbstractCapability[Any]) -> bool:
    if isinstance(capability, Hooks) and any(map(capability._get, _OUTPUT_HOOKS)):
        return True
    modules = (getattr(capability, hook).__module__ for hook in _OUTPUT_HOOKS)
    return isinstance(capability, RaiseContentFilterError) or not all(
        module.startswith(_TRUSTED_PACKAGES) for module in modules
    )

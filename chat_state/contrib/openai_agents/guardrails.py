"""Finds out whether a run's output has to pass a guardrail."""

from typing import Any

from agents import Agent, Handoff, RunConfig


def has_output_guardrails(agent: Agent[Any], config: RunConfig) -> bool:
    """Whether the run, this agent, or any agent that it can hand off to has an output guardrail."""
    found, seen = [agent], {id(agent)}
    for each in found:
        for target in map(_target, each.handoffs):
            if isinstance(target, Agent) and id(target) not in seen:
                seen.add(id(target))
                found.append(target)
    return bool(config.output_guardrails) or any(each.output_guardrails for each in found)


def has_parallel_input_guardrails(agent: Agent[Any], config: RunConfig) -> bool:
    """Whether a check of the input runs beside the first request, and may trip after its words."""
    return any(
        each.run_in_parallel for each in (*agent.input_guardrails, *(config.input_guardrails or ()))
    )


def _target(handoff: Agent[Any] | Handoff[Any, Any]) -> object:
    """Return a handoff's agent, or None if the handoff chooses it only when it is called."""
    if isinstance(handoff, Handoff):
        return handoff._agent_ref() if handoff._agent_ref else None
    return handoff

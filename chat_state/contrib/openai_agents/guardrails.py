"""Finds out whether a run's output has to pass a guardrail."""

from typing import Any

from agents import Agent, Handoff, RunConfig


def has_output_guardrails(agent: Agent[Any], config: RunConfig) -> bool:
    """On the run, on this agent, or on any that it can hand off to."""
    found, seen = [agent], {id(agent)}
    for each in found:
        for target in map(_target, each.handoffs):
            if isinstance(target, Agent) and id(target) not in seen:
                seen.add(id(target))
                found.append(target)
    return bool(config.output_guardrails) or any(each.output_guardrails for each in found)


def _target(handoff: Agent[Any] | Handoff[Any, Any]) -> object:
    """None for a ``Handoff`` that chooses its agent only when it is called."""
    if isinstance(handoff, Handoff):
        return handoff._agent_ref() if handoff._agent_ref else None
    return handoff

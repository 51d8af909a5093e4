"""Runs an agent of the OpenAI Agents SDK in a turn, on the conversation's history."""

from chat_state.contrib.agents import Call, Reply, Stream, Usage
from chat_state.contrib.openai_agents.framework import OpenAIAgents
from chat_state.contrib.openai_agents.session import Session

__all__ = ["Call", "Reply", "Session", "Stream", "Usage", "run", "stream"]

_framework = OpenAIAgents()
run, stream = _framework.run, _framework.stream

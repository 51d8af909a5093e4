"""Runs a pydantic-ai agent in a turn, on the conversation's history."""

from chat_state.contrib.agents import Call, Reply, Stream, Usage
from chat_state.contrib.pydantic_ai.framework import PydanticAI

__all__ = ["Call", "Reply", "Stream", "Usage", "run", "stream"]

_framework = PydanticAI()
run, stream = _framework.run, _framework.stream

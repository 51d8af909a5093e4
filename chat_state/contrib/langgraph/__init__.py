"""Runs a LangGraph graph or a LangChain agent in a turn, on the conversation's history."""

from chat_state.contrib.agents import Call, Reply, Stream, Usage
from chat_state.contrib.langgraph.framework import LangGraph

__all__ = ["Call", "Reply", "Stream", "Usage", "run", "stream"]

_framework = LangGraph()
run, stream = _framework.run, _framework.stream

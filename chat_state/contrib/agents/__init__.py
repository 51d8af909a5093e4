"""The code that the agent framework modules share.

A module for another framework needs only these names.
"""

from chat_state.contrib.agents.approvals import question
from chat_state.contrib.agents.client_tools import Offered
from chat_state.contrib.agents.dialect import Dialect, RequestedCall, Result, as_text, file_name
from chat_state.contrib.agents.draft_builder import DraftBuilder
from chat_state.contrib.agents.errors import CannotReplay, CutShort, must_reach_the_turn
from chat_state.contrib.agents.framework import Framework
from chat_state.contrib.agents.history import CLEAR, History, Window
from chat_state.contrib.agents.reply import Call, Reply, Usage, call_of
from chat_state.contrib.agents.request import Request
from chat_state.contrib.agents.run import Run
from chat_state.contrib.agents.steps import Record, tool_key
from chat_state.contrib.agents.stream import Stream
from chat_state.contrib.agents.values import keep_value, restore_value
from chat_state.process.turn_context import keep_from_inner_turns
from chat_state.runtime.effects.spending import Tokens

__all__ = [
    "CLEAR",
    "Call",
    "CannotReplay",
    "CutShort",
    "Dialect",
    "DraftBuilder",
    "Framework",
    "History",
    "Offered",
    "Record",
    "Reply",
    "Request",
    "RequestedCall",
    "Result",
    "Run",
    "Stream",
    "Tokens",
    "Usage",
    "Window",
    "as_text",
    "call_of",
    "file_name",
    "keep_from_inner_turns",
    "keep_value",
    "must_reach_the_turn",
    "question",
    "restore_value",
    "tool_key",
]

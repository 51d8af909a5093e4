"""The durable state layer for chat bots and agents on Django."""

from chat_state.runtime.channel import Channel
from chat_state.runtime.chats import Chat
from chat_state.runtime.config import StoreConfig, TranscriptsConfig
from chat_state.runtime.events.click import Action, Click
from chat_state.runtime.events.failure import FailedTurn
from chat_state.runtime.events.message import File, Message
from chat_state.runtime.events.notice import Notice
from chat_state.runtime.events.payload import Outcome
from chat_state.runtime.events.timer import Timer
from chat_state.runtime.outlet import Outlet, Part
from chat_state.runtime.parts import Card, Reasoning, Source, ToolCall
from chat_state.runtime.policy.budget import Budget
from chat_state.runtime.retry import Retry
from chat_state.runtime.thread import Thread
from chat_state.runtime.transcripts import TranscriptEntry
from chat_state.runtime.upkeep.approvals import Approval
from chat_state.runtime.usage import UsageRow
from chat_state.stores import get_store

__all__ = [
    "Action",
    "Approval",
    "Budget",
    "Card",
    "Channel",
    "Chat",
    "Click",
    "FailedTurn",
    "File",
    "Message",
    "Notice",
    "Outcome",
    "Outlet",
    "Part",
    "Reasoning",
    "Retry",
    "Source",
    "StoreConfig",
    "Thread",
    "Timer",
    "ToolCall",
    "TranscriptEntry",
    "TranscriptsConfig",
    "UsageRow",
    "get_store",
]

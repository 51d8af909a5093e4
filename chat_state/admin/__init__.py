"""The admin's pages. Django imports this only if its admin is installed."""

from chat_state.admin import (
    actions,
    conversations,
    feedback,
    inbox,
    keyed,
    locks,
    overview,
    transcripts,
    turns,
    usage,
)

__all__ = [
    "actions",
    "conversations",
    "feedback",
    "inbox",
    "keyed",
    "locks",
    "overview",
    "transcripts",
    "turns",
    "usage",
]

"""A graph's state beside its messages, which goes from each answer to the next turn."""

import logging
from typing import Any

from chat_state.contrib.agents import keep_value, restore_value
from chat_state.contrib.langgraph.serializer import pack, unpack


def dump_state(values: dict[str, Any]) -> dict[str, Any]:
    """Each value as JSON if it has that form, and else as LangGraph would store it."""
    return {key: keep_value(value) or pack(value) for key, value in values.items()}


def load_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Without a value that its class no longer takes, or the conversation could never go on."""
    values = {}
    for key, kept in stored.items():
        try:
            values[key] = unpack(kept) if "packed" in kept else restore_value(kept)
        except LookupError:
            logging.getLogger("chat_state").warning("A graph's %r no longer fits its type.", key)
    return values

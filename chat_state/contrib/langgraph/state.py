"""A graph's state beside its messages, which goes from each answer to the next turn."""

import logging
from typing import Any

from chat_state.contrib.agents import keep_value, restore_value
from chat_state.contrib.langgraph.serializer import pack, unpack


def dump_state(values: dict[str, Any]) -> dict[str, Any]:
    """Serialize a graph's state: each value as JSON if possible, else as LangGraph stores it."""
    return {key: keep_value(value) or pack(value) for key, value in values.items()}


def load_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Restore a graph's state from what ``dump_state`` returned.

    A value that its class does not accept is left out, or the conversation could never go on.
    """
    values = {}
    for key, kept in stored.items():
        try:
            values[key] = unpack(kept) if "packed" in kept else restore_value(kept)
        except LookupError:
            logging.getLogger("chat_state").warning("A graph's %r no longer fits its type.", key)
    return values

"""Serializes a run's values so that they hold no copy of the history, and each message once."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command

from chat_state.contrib.langgraph.dialect import starts_with

_HISTORY, _MESSAGE, _OWN = "chat_state_history", "chat_state_message", "chat_state_dict"
_PLAIN = JsonPlusSerializer(pickle_fallback=False)
_MARKS = {_HISTORY, _MESSAGE, _OWN}


class Serializer:
    """A checkpoint serializer that stores a mark for the history, and a digest for each message.

    A list that starts with the history is read back with the history as it is by then. So an edit
    or a deletion reaches a run that has waited for a retry, or for an approval. The mark has only
    those of the history's messages that the list has another text for.
    """

    def __init__(self, history: list[BaseMessage], shortened: Callable[[Any], Any]) -> None:
        self._history, self._shortened = history, shortened
        self.messages: dict[str, tuple[str, bytes]] = {}
        """The serialized messages, by their digests."""

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        return _PLAIN.dumps_typed(self._packed(obj))

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        return self._unpacked(_PLAIN.loads_typed(data))

    def pack(self, value: Any) -> dict[str, str]:
        """Return a value as JSON that has its own messages, and so needs no checkpoint."""
        own = Serializer(self._history, self._shortened)
        return pack([own._packed(value), own.messages])

    def unpack(self, kept: dict[str, str]) -> Any:
        own = Serializer(self._history, self._shortened)
        value, own.messages = unpack(kept)
        return own._unpacked(value)

    def _packed(self, value: Any) -> Any:
        if isinstance(value, BaseMessage):
            stored = _PLAIN.dumps_typed(value)
            self.messages.setdefault(digest := sha256(stored[1]).hexdigest()[:24], stored)
            return {_MESSAGE: digest}
        if type(value) is list and starts_with(value, self._history):
            pairs = zip(value, self._history, strict=False)
            changed = (new for new, old in pairs if new is not old and new != old)
            rest = value[len(self._history) :]
            return [{_HISTORY: [*map(self._packed, changed)]}, *map(self._packed, rest)]
        if type(value) is list:
            return [*map(self._packed, value)]
        if type(value) is dict:
            packed = {key: self._packed(each) for key, each in value.items()}
            # A user's own dict may look like one of our marks.
            return {_OWN: [*packed.items()]} if packed.keys() & _MARKS else packed
        if isinstance(value, Command):
            return replace(value, update=self._packed(value.update))
        return value

    def _unpacked(self, value: Any) -> Any:
        if type(value) is list and value and type(value[0]) is dict and _HISTORY in value[0]:
            changed = {each.id: each for each in map(self._unpacked, value[0][_HISTORY])}
            history = (changed.get(each.id, each) for each in self._history)
            return [*history, *map(self._unpacked, value[1:])]
        if type(value) is list:
            return [*map(self._unpacked, value)]
        if type(value) is dict and _MESSAGE in value:
            message = _PLAIN.loads_typed(self.messages[value[_MESSAGE]])
            if isinstance(message, ToolMessage):
                message.content = self._shortened(message.content)
            return message
        if type(value) is dict:
            return {key: self._unpacked(each) for key, each in value.get(_OWN) or value.items()}
        if isinstance(value, Command):
            return replace(value, update=self._unpacked(value.update))
        return value


def pack(value: object) -> dict[str, str]:
    """Any value that LangGraph can store, as JSON."""
    kind, packed = _PLAIN.dumps_typed(value)
    return {"kind": kind, "packed": b64encode(packed).decode()}


def unpack(kept: dict[str, str]) -> Any:
    return _PLAIN.loads_typed((kept["kind"], b64decode(kept["packed"])))

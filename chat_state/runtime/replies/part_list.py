"""The parts of a reply that is being written, and the limits on their size."""

import threading
from dataclasses import replace
from itertools import count, islice
from typing import Any

from chat_state.exceptions import InvalidValue
from chat_state.runtime.parts import Placed, Reasoning, ReplyPart, ToolCall, fields_of, key_of
from chat_state.stores.codec import decode, dump, encode

# In characters. Reasoning and the contents of calls are shortened to fit, and the rest is refused.
_MAX_REASONING = 100_000
_MAX_VALUE, _LEAST_VALUE = 100_000, 1000
_MAX_CALLS = _MAX_CARDS_AND_SOURCES = 500_000
_LEAST_FOR_A_KEY = 100


class PartList:
    """The parts of one reply, in order. Any thread may add to it, and read ``placed``."""

    def __init__(self) -> None:
        self._by_key: dict[str, Placed] = {}
        self._sizes: dict[str, int] = {}
        self._used = {"reasoning": 0, "calls": 0, "others": 0}
        self._numbers, self._mutex = count(), threading.Lock()

    @property
    def placed(self) -> tuple[Placed, ...]:
        with self._mutex:
            return tuple(self._by_key.values())

    def add(self, part: ReplyPart, at: int) -> str:
        """Add a part, and return its key. It replaces an earlier part with that key."""
        with self._mutex:
            if isinstance(part, Reasoning):
                return self._add_reasoning(part.text, at)
            key = key_of(part) or str(next(self._numbers))
            old, old_size = self._by_key.get(key), self._sizes.get(key, 0)
            if isinstance(part, ToolCall):
                part = _fitted(part, old, _MAX_CALLS - self._used["calls"] + old_size)
            size = len(dump(fields_of(part)))
            if _group(part) == "others":
                _check_size(self._used["others"] - old_size + size)
            self._put(Placed(key, old.at if old else at, part), size)
            return key

    def _add_reasoning(self, words: str, at: int) -> str:
        """Add reasoning. It extends the last part, if that is reasoning with no text after it."""
        if not (words := words[: _MAX_REASONING - self._used["reasoning"]]):
            return ""
        last = next(reversed(self._by_key.values()), None)
        if last and last.at == at and isinstance(last.part, Reasoning):
            key, words = last.key, last.part.text + words
        else:
            key = str(next(self._numbers))
        self._put(Placed(key, at, Reasoning(words)), len(words))
        return key

    def _put(self, placed: Placed, size: int) -> None:
        self._used[_group(placed.part)] += size - self._sizes.get(placed.key, 0)
        self._by_key[placed.key], self._sizes[placed.key] = placed, size

    def discard(self, key: str) -> None:
        with self._mutex:
            if placed := self._by_key.pop(key, None):
                self._used[_group(placed.part)] -= self._sizes.pop(key)


def _group(part: ReplyPart) -> str:
    if isinstance(part, Reasoning):
        return "reasoning"
    return "calls" if isinstance(part, ToolCall) else "others"


def _check_size(size: int) -> None:
    if size > _MAX_CARDS_AND_SOURCES:
        raise InvalidValue(
            f"A reply's cards and sources may have {_MAX_CARDS_AND_SOURCES:,} characters of JSON."
        )


def _fitted(call: ToolCall, old: Placed | None, room: int) -> ToolCall:
    """Return the call with its values shortened to fit. Arguments that ``old`` has are kept."""
    room = max(_LEAST_VALUE, min(_MAX_VALUE, room))
    if old and isinstance(old.part, ToolCall) and old.part.arguments is not None:
        arguments = old.part.arguments
    else:
        arguments = _shortened(decode(encode(call.arguments)), room)
    result, error = _shortened(decode(encode(call.result)), room), _shortened(call.error, room)
    return replace(call, arguments=arguments, result=result, error=error)


def _shortened(value: Any, room: int) -> Any:
    """Shorten a JSON value to about ``room`` characters.

    An object stays an object, and a list keeps its first items, so a page can still draw it.
    """
    if isinstance(value, str):
        return value if len(value) <= room else f"{value[:room]}\u2026"
    if not isinstance(value, list | dict) or len(dump(value)) <= room or not value:
        return value
    if isinstance(value, dict):
        items = [*islice(value.items(), max(1, room // _LEAST_FOR_A_KEY))]
        share = room // len(items)
        return {key[:share]: _shortened(each, share) for key, each in items}
    kept, used = [], 0
    for item in value:
        if (used := used + len(dump(item)) + 1) > room:
            break
        kept.append(item)
    return kept or [_shortened(value[0], room)]

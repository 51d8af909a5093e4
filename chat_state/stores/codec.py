"""The one way in which values become text. What it accepts comes back equal.

A channel's content (events, state, steps, actions, entries and errors) enters and leaves a store
only through ``to_stored`` and ``from_stored``. Keys, ids and times do not pass through them.
"""

import json
import re
from typing import Any

from chat_state.exceptions import InvalidValue

MAX_BYTES = 8 * 1024 * 1024
MAX_DEPTH = 100

_dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_TOO_LARGE = "A value may take at most 8 MiB as JSON. Store it elsewhere and keep a reference."


class Envelope(dict[str, Any]):
    """A record of ours around values that were checked already. The limits are for those."""


def encode(value: object) -> str:
    """JSON text with no NUL or lone surrogate in it, which any backend can keep."""
    if isinstance(value, Envelope):
        return dump(value)
    _check_shape(value)
    text = dump(value)
    if len(text) > MAX_BYTES // 4 and len(text.encode()) > MAX_BYTES:
        raise InvalidValue(_TOO_LARGE)
    return text


decode = json.loads


def dump(value: object) -> str:
    """``encode`` without the limits, for records of ours."""
    try:
        text = _dumps(value)
    except (TypeError, ValueError) as error:
        raise InvalidValue(f"The value is not JSON: {error}.") from None
    if text.isascii():
        return text
    if _SURROGATE_PAIR.search(text):
        raise InvalidValue("The text holds both halves of a surrogate pair; JSON would join them.")
    return text.encode(errors="backslashreplace").decode()


def to_stored(content: str) -> str:
    """Content in the form in which a store keeps it, which is the text itself."""
    return content


def from_stored(stored: str) -> str:
    """The content that ``to_stored`` was given."""
    return stored


def store_json(value: object) -> str:
    """``to_stored`` for JSON whose limits have been checked."""
    return to_stored(dump(value))


def load_json(stored: str) -> Any:
    return decode(from_stored(stored))


def _check_shape(value: object) -> None:
    """Refuse what JSON would silently change, and what is too big to be worth encoding."""
    level, size = [value], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        nested = False
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, int):
                size += item.bit_length() * 3 // 10  # Its digits, at least.
            elif isinstance(item, dict | list | tuple):
                nested = True
                size += len(item)
                if isinstance(item, dict):
                    size += _size_of_keys(item)
                below.extend(item.values() if isinstance(item, dict) else item)
            if size > MAX_BYTES:
                raise InvalidValue(_TOO_LARGE)
        if not nested:
            return
        level = below
    raise InvalidValue(f"A value may be at most {MAX_DEPTH} levels deep, and not contain itself.")


def _size_of_keys(mapping: dict[Any, Any]) -> int:
    try:
        return len("".join(mapping))
    except TypeError:
        raise InvalidValue("Dict keys must be strings: JSON would turn others into them.") from None

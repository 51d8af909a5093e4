"""The one way in which values become text. What it accepts comes back equal.

A channel's content (events, state, steps, actions, entries and errors) enters and leaves a store
only through ``to_stored`` and ``from_stored``. A store's own values pass ``seal`` and ``unseal``.
Keys, ids and times pass none of them.
"""

import json
import re
from contextlib import suppress
from typing import Any

from chat_state.exceptions import InvalidValue, MissingKey
from chat_state.stores import encryption

MAX_BYTES = 8 * 1024 * 1024
MAX_DEPTH = 100

_dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_TOO_LARGE = "A value may take at most 8 MiB as JSON. Store it elsewhere and keep a reference."
_ENCRYPTED, _PLAIN = "chat_state:encrypted", "chat_state:plain"
_MARKS = (f'{{"{_ENCRYPTED}":', f'{{"{_PLAIN}":')
_WRAPPED = re.compile(rf'\{{"(?:{_ENCRYPTED}":"([\w=-]+)"|{_PLAIN}":(".*"))\}}', re.ASCII)
_NESTED = re.compile(rf'({_ENCRYPTED}\\*":\\*")([\w=-]+)', re.ASCII)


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
    """Content as a store keeps it. If it is JSON, so is that."""
    if keys := encryption.keys():
        return f'{{"{_ENCRYPTED}":"{encryption.encrypt(keys[0], content)}"}}'
    # Or a user could write what is later taken for encrypted content.
    return dump({_PLAIN: content}) if content.startswith(_MARKS) else content


def from_stored(stored: str) -> str:
    """The content that ``to_stored`` was given."""
    if not stored.startswith(_MARKS):
        return stored
    if found := _WRAPPED.fullmatch(stored):
        return encryption.decrypt(found[1])[0] if found[1] else str(decode(found[2]))
    return stored


def with_newest_key(stored: str) -> str:
    """The same text if it is under that key already, with all the stored content that it holds."""
    found = _WRAPPED.fullmatch(stored)
    content, is_newest = (
        encryption.decrypt(found[1]) if found and found[1] else (from_stored(stored), False)
    )
    renewed = _NESTED.sub(_with_newest_key_inside, content)
    return stored if not stored or (is_newest and renewed == content) else to_stored(renewed)


def _with_newest_key_inside(found: re.Match[str]) -> str:
    """A step or an item of the outbox may hold a payload, as that is stored."""
    with suppress(MissingKey):  # Such as a user's text that only looks like it.
        renewed = with_newest_key(dump({_ENCRYPTED: found[2]}))
        return found[1] + str(decode(renewed)[_ENCRYPTED])
    return found[0]


def seal(value: Any) -> Any:
    """``to_stored`` for a store's own value. A record of ours has had that, part by part."""
    if isinstance(value, Envelope) or not (_is_wrapped(value) or encryption.keys()):
        return value
    return Envelope(decode(to_stored(encode(value))))


def unseal(value: Any) -> Any:
    return load_json(dump(value)) if _is_wrapped(value) else value


def _is_wrapped(value: object) -> bool:
    return isinstance(value, dict) and len(value) == 1 and next(iter(value)) in (_ENCRYPTED, _PLAIN)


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

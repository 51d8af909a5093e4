"""The one way in which values become text. What it accepts comes back equal.

Content enters and leaves a store only through ``to_stored`` and ``from_stored``. ``schema`` calls
them for a channel's records, and ``seal`` and ``unseal`` for a store's own values.
"""

import json
import re
from collections.abc import Collection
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
# Each of Fernet's tokens starts so. Before 0.3.0, a user's text could have any other.
_WRAPPED = re.compile(rf'\{{"(?:{_ENCRYPTED}":"(gAAAAA[\w=-]+)"|{_PLAIN}":(".*"))\}}', re.ASCII)
_NESTED = re.compile(
    rf'("payload":|"[0-9a-f]{{40}}",)"\{{\\"{_ENCRYPTED}\\":\\"([\w=-]+)\\"\}}"', re.ASCII
)


class Envelope(dict[str, Any]):
    """Our own wrapper around values that were checked already, so the limits skip it."""


class Unreadable(str):
    """Stored content that no key opens. It can be written back where it was, and nowhere else."""

    __slots__ = ("label",)
    label: str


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


def to_stored(content: str, label: str) -> str:
    """Content as a store keeps it at ``label``, encrypted if there are keys. JSON stays JSON."""
    if isinstance(content, Unreadable) and content.label == label:
        return str(content)
    if keys := encryption.keys():
        return f'{{"{_ENCRYPTED}":"{encryption.encrypt(keys[0], readable(content), label)}"}}'
    # Or a user could write what is later taken for encrypted content.
    return dump({_PLAIN: content}) if readable(content).startswith(_MARKS) else content


def from_stored(stored: str, label: str) -> str:
    """The content that ``to_stored`` was given."""
    return _open(stored, label)[0] if stored.startswith(_MARKS) else stored


def decrypt_or_mark(stored: str, label: str) -> str:
    """As ``from_stored``, but return content that no key opens as ``Unreadable``."""
    try:
        return from_stored(stored, label)
    except MissingKey:
        (unreadable := Unreadable(stored)).label = label
        return unreadable


def readable(content: str) -> str:
    """Return the content, or raise ``MissingKey`` if it is ``Unreadable``. Call this before use."""
    if isinstance(content, Unreadable):
        raise encryption.missing_key()
    return content


def load_json(content: str) -> Any:
    return decode(readable(content))


def known_fields(names: Collection[str], stored: dict[str, Any]) -> dict[str, Any]:
    """Keep only the fields in ``names``.

    Stored JSON may have fields that have been dropped since.
    """
    return {name: value for name, value in stored.items() if name in names}


def with_newest_key(stored: str, label: str) -> str:
    """Encrypt with the newest key, unless the text is under it already and bound to its label."""
    content, is_current = _open(stored, label)
    return stored if is_current or not stored else to_stored(content, label)


def _open(stored: str, label: str) -> tuple[str, bool]:
    if not (found := _WRAPPED.fullmatch(stored)):
        return stored, False
    if not found[1]:
        return str(decode(found[2])), False
    text, is_newest, is_bound = encryption.decrypt(found[1], label)
    return (text, is_newest) if is_bound else (_NESTED.sub(_open_nested, text), False)


def _open_nested(found: re.Match[str]) -> str:
    """Decrypt a payload that 0.3.0 encrypted inside an encrypted step or outbox item."""
    with suppress(MissingKey):  # Such as a user's text that only looks like it.
        return found[1] + dump(encryption.decrypt(found[2], "").text)
    return found[0]


def seal(value: Any, label: str) -> Any:
    """``to_stored`` for a store's own value.

    Skips an ``Envelope``, whose parts have been through it.
    """
    if isinstance(value, Envelope) or not (_is_wrapped(value) or encryption.keys()):
        return value
    return Envelope(decode(to_stored(encode(value), label)))


def unseal(value: Any, label: str) -> Any:
    return decode(from_stored(dump(value), label)) if _is_wrapped(value) else value


def _is_wrapped(value: object) -> bool:
    return isinstance(value, dict) and len(value) == 1 and next(iter(value)) in (_ENCRYPTED, _PLAIN)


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

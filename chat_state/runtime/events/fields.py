"""The checks that the fields of all events share."""

import re
from typing import Any
from uuid import UUID

from chat_state.exceptions import InvalidValue
from chat_state.stores.arguments import check_key, optional_seconds
from chat_state.stores.codec import MAX_BYTES, encode

_LABEL = re.compile(r"[!-~]([ -~]{0,62}[!-~])?")


def identifier(value: object, name: str) -> str:
    """Check an id and return it as text. Platforms and primary keys also give ints and UUIDs."""
    if isinstance(value, int | UUID) and not isinstance(value, bool):
        value = str(value)
    return check_key(value, name)


def optional_identifier(value: object, name: str) -> str | None:
    return None if value is None or value == "" else identifier(value, name)


def label(value: object, name: str) -> str:
    if not isinstance(value, str) or not _LABEL.fullmatch(value):
        raise InvalidValue(f"{name} must be a name of 1 to 64 printable ASCII characters.")
    return str.__str__(value)


def check_text(text: object) -> str:
    if not isinstance(text, str):
        raise InvalidValue(f"text must be a string, not {type(text).__name__}.")
    if text.isascii():
        return str.__str__(text)
    # This joins an emoji that is held as two surrogate halves, and leaves a lone half as it is.
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def clean(event: Any) -> None:
    """Check the fields that every dispatched event has, and give them one form."""
    kind = type(event).__name__
    vars(event).update(
        id=identifier(event.id, f"{kind}.id"),
        conversation=identifier(event.conversation, f"{kind}.conversation"),
        actor=optional_identifier(event.actor, f"{kind}.actor"),
        platform=label(event.platform, f"{kind}.platform"),
        dedup_ttl=optional_seconds(event.dedup_ttl, f"{kind}.dedup_ttl"),
    )


def check_size(event: Any) -> None:
    """Refuse, before any copy is made of it, an event that could not be stored or handled."""
    if sum(len(encode(part).encode()) for part in _parts(event) if part is not None) > MAX_BYTES:
        raise InvalidValue(
            "An event's text, data, context and files may take at most 8 MiB together as JSON."
        )


def _parts(event: Any) -> list[object]:
    parts = [event.data, getattr(event, "context", None), getattr(event, "text", None) or None]
    parts += [vars(file) for file in getattr(event, "files", ())]
    return parts + _parts(quote) if (quote := getattr(event, "quote", None)) else parts

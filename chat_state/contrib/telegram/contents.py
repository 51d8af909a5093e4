"""A message's text, with what people see in it and beside it."""

from collections.abc import Iterator, Mapping
from typing import Any

from chat_state.contrib.telegram import shapes

# By attachment: the fields that people read in it, at any depth.
_SHOWN = {
    "venue": ("title", "address", "latitude", "longitude"),
    "location": ("latitude", "longitude"),
    "contact": ("first_name", "last_name", "phone_number"),
    "poll": ("question", "text"),
    "checklist": ("title", "text"),
    "dice": ("emoji", "value"),
}


def text_of(post: shapes.Post, fields: Mapping[str, Any]) -> str:
    """Return a post's words, and any attachment that is no file."""
    kind = next((name for name in _SHOWN if name in fields), None)
    shown = kind and f"[{kind}: {', '.join(_values(fields[kind], _SHOWN[kind]))}]"
    return "\n".join(filter(None, [_with_links(post), shown]))


def _with_links(post: shapes.Post) -> str:
    """Return a post's text, with each link's hidden address after its words.

    Telegram counts offsets in UTF-16.
    """
    units, start, pieces = (
        (post.text or post.caption or "").encode("utf-16-le", "surrogatepass"),
        0,
        [],
    )
    links = (each for each in post.entities or post.caption_entities if each.url)
    for end, url in sorted((2 * (each.offset + each.length), each.url) for each in links):
        pieces += [units[start:end], f" ({url})".encode("utf-16-le", "surrogatepass")]
        start = end
    return b"".join([*pieces, units[start:]]).decode("utf-16-le", "surrogatepass")


def _values(value: Any, names: tuple[str, ...]) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (str(value[name]) for name in names if name in value)
        value = [each for name, each in value.items() if name in ("location", "options", "tasks")]
    if isinstance(value, list):
        for each in value:
            yield from _values(each, names)

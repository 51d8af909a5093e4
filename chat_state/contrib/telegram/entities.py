"""A message as text and entities, which need no escaping."""

import re
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any

from chat_state import Part
from chat_state.contrib.platforms import Button, Span

_USERNAME = re.compile(r"(?<![A-Za-z0-9])@[A-Za-z0-9_]+")
# Telegram ignores a message's entities beyond this number.
_MAX_ENTITIES = 100
_STYLES = {"bold": "bold", "italic": "italic", "strike": "strikethrough"}
_EXTRA = {"text_link": "url", "pre": "language"}
Kind = tuple[str, str]
"""An entity's type, and its address or language."""


def units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def has_few_entities(part: Part) -> bool:
    """Whether a part stays within Telegram's limit on entities.

    An @name takes one entity, and may cut each style around it in two.
    """
    if not part.has_markup:
        return True
    styles = sum(len(span.styles) + bool(span.link) + bool(span.block) for span in part.spans)
    return styles + 5 * len(_USERNAME.findall(part.text)) <= _MAX_ENTITIES - 5


def fields_of(part: Part) -> dict[str, Any]:
    part = part._replace(spans=(*_without_email_links(part.spans),))
    words = "".join(span.text for span in part.spans)
    text = f"{words.rstrip()}\n\n{part.note}".lstrip("" if words else None) if part.note else words
    # For each character: the entity that may be in no other, its styles, and whether it is quoted.
    alone: list[Kind | None] = [None] * len(text)
    styles, quoted, at = [tuple[str, ...]()] * len(text), [False] * len(text), 0
    for span in part.spans:
        length = max(0, min(len(span.text), len(words.rstrip()) - at))
        code = ("code", "") if "code" in span.styles else None
        kind = ("pre", span.language) if span.block == "code" else code
        alone[at : at + length] = [("text_link", span.link) if span.link else kind] * length
        styles[at : at + length] = [span.styles] * length
        quoted[at : at + length] = [span.block == "quote"] * length
        at += length
    # Telegram pings for an @name in plain text too, but not for one that is set as code.
    for start, end in _names(text):
        alone[start:end] = [kind or ("code", "") for kind in alone[start:end]]
    return {"text": text, "entities": _entities(text, alone, styles, quoted) or None}


def keyboard(buttons: tuple[Button, ...]) -> dict[str, Any]:
    row = [{"text": button.label, "callback_data": button.token} for button in buttons]
    return {"inline_keyboard": [row[start : start + 4] for start in range(0, len(row), 4)]}


def _without_email_links(spans: tuple[Span, ...]) -> Iterator[Span]:
    """Turn ``mailto:`` links into plain text, in which Telegram finds the address itself.

    Given such a link, Telegram would link to the address's domain, over http.
    """
    for link, same in groupby(spans, lambda span: span.link):
        if link.lower().startswith("mailto:"):
            linked = Part((*same,))
            yield Span(
                linked.text.replace(f"({link})", f"({link[len('mailto:') :]})"),
                block=linked.spans[0].block,
            )
        else:
            yield from same


def _names(text: str) -> list[tuple[int, int]]:
    spans = [found.span() for found in _USERNAME.finditer(text)]
    if rest := spans[_MAX_ENTITIES - 1 :]:
        spans[_MAX_ENTITIES - 1 :] = [(rest[0][0], rest[-1][1])]
    return spans


def _entities(
    text: str, alone: list[Kind | None], styles: list[tuple[str, ...]], quoted: list[bool]
) -> list[dict[str, Any]]:
    """Build Telegram's entities from the formatting of each character.

    Code takes no style, and a quote holds no code or link, so such a quote is set in italics.
    """
    found = [(kind, start, end) for kind, start, end in _runs(alone) if kind]
    for is_quote, start, end in _runs(quoted):
        if is_quote and any(alone[start:end]):
            styles[start:end] = [(*each, "italic") for each in styles[start:end]]
        elif is_quote:
            found.append((("blockquote", ""), start, end))
    for (kind, _, names), start, end in _runs([*zip(alone, quoted, styles, strict=True)]):
        if not kind or kind[0] == "text_link":
            found += [((_STYLES[name], ""), start, end) for name in _STYLES if name in names]
    offsets = [0, *accumulate(1 + (char > "\uffff") for char in text)]
    return [
        {"type": name, "offset": offsets[start], "length": offsets[end] - offsets[start]}
        | ({_EXTRA[name]: extra} if extra else {})
        for (name, extra), start, end in sorted(found, key=lambda each: (each[1], -each[2]))
    ]


def _runs(values: list[Any]) -> list[tuple[Any, int, int]]:
    """Each stretch of equal values, with its start and end."""
    runs, at = [], 0
    for value, group in groupby(values):
        runs.append((value, at, at := at + len([*group])))
    return runs

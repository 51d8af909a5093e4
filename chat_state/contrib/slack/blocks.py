"""A message as Block Kit. Only Slack's own elements can ping, and none is made from a text."""

import html
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from chat_state import Part
from chat_state.contrib.platforms import MAX_LABEL, Button, Span
from chat_state.contrib.slack.events import ACTION_PREFIX
from chat_state.exceptions import InvalidValue

_MAX_BUTTONS = 25
_CONTAINERS = {
    "": "rich_text_section",
    "quote": "rich_text_quote",
    "code": "rich_text_preformatted",
}


def escaped(text: str) -> str:
    """Escape a text for Slack. With its brackets escaped, "<!channel>" pings nobody."""
    return html.escape(text, quote=False)


def fields_of(part: Part) -> dict[str, Any]:
    """Return a part as the fields that ``chat.postMessage`` and ``chat.update`` share."""
    blocks: list[dict[str, Any]] = []
    if part.has_markup:
        blocks.append({"type": "rich_text", "elements": _containers(part.spans)})
    elif part.text:
        blocks.append({"type": "section", "text": _plain(part.text), "expand": True})
    if part.buttons:
        blocks.append(actions(part.buttons))
    if part.note:
        blocks.append({"type": "context", "elements": [_plain(part.note)]})
    blocks[0] |= {"block_id": part.mark} if part.mark else {}
    return {"text": escaped(part.text or part.note), "blocks": blocks, "parse": "none"}


def actions(buttons: tuple[Button, ...]) -> dict[str, Any]:
    has_good_labels = all(0 < len(button.label) <= MAX_LABEL for button in buttons)
    if not (0 < len(buttons) <= _MAX_BUTTONS and has_good_labels):
        raise InvalidValue("Slack takes 1 to 25 buttons, with labels of 1 to 75 characters.")
    elements = [
        {
            "type": "button",
            "action_id": f"{ACTION_PREFIX}{number}",
            "text": {"type": "plain_text", "text": button.label},
            "value": button.token,
        }
        for number, button in enumerate(buttons)
    ]
    return {"type": "actions", "elements": elements}


def _plain(text: str) -> dict[str, Any]:
    return {"type": "plain_text", "text": escaped(text), "emoji": False}


def _containers(spans: Iterable[Span]) -> list[dict[str, Any]]:
    return [
        {"type": _CONTAINERS[block], "elements": [*map(_element, group)]}
        for block, group in groupby(spans, lambda span: span.block)
    ]


def _element(span: Span) -> dict[str, Any]:
    element = {"type": "link", "url": span.link} if span.link else {"type": "text"}
    style = {"style": dict.fromkeys(span.styles, True)} if span.styles else {}
    return {**element, "text": span.text, **style}

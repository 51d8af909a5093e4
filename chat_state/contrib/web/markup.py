"""Markdown as a tree, from which the widget builds elements. No HTML is ever sent or parsed."""

from collections.abc import Iterator
from typing import Any

from markdown_it.token import Token

from chat_state.runtime.replies import markdown

Node = list[Any]
"""A tag, its attributes, and then its children, which are nodes or text."""
_MAX_DEPTH = 40


def blocks_of(text: str, is_markdown: bool) -> list[Node]:
    blocks = _tree(markdown.parse(text)) if is_markdown else []
    return blocks or ([["p", {"class": "plain"}, text]] if text.strip() else [])


def _tree(tokens: list[Token]) -> list[Node]:
    stack: list[Node] = [[]]
    for token in _flat(tokens):
        if token.nesting < 0:
            stack.pop()
        elif token.nesting > 0 and len(stack) > _MAX_DEPTH:
            stack.append(stack[-1])
        elif token.nesting > 0:
            stack[-1].append(node := [token.tag, _attributes(token)])
            stack.append(node)
        else:
            stack[-1].append(_leaf(token))
    return stack[0]


def _flat(tokens: list[Token]) -> Iterator[Token]:
    """The paragraphs of a tight list are hidden."""
    for token in tokens:
        if token.type == "inline":
            yield from token.children or ()
        elif not token.hidden:
            yield token


def _leaf(token: Token) -> Node | str:
    if token.tag == "code":
        code = ["code", {}, token.content.removesuffix("\n")]
        return code if token.type == "code_inline" else ["pre", {"tabindex": "0"}, code]
    return [token.tag, {}] if token.tag else token.content


def _attributes(token: Token) -> dict[str, Any]:
    if token.tag == "a":
        return {
            "href": token.attrs["href"],
            "target": "_blank",
            "rel": "noopener noreferrer nofollow",
        }
    if style := token.attrs.get("style"):  # A strict CSP allows no such attribute.
        return {"class": str(style).rpartition(":")[2]}
    return {"start": token.attrs["start"]} if "start" in token.attrs else {}

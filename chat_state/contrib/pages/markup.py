"""Markdown as a tree, from which the widget builds elements. No HTML is ever sent or parsed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from markdown_it.token import Token

from chat_state.runtime.replies import markdown

Node = list[Any]
"""A tag, its attributes, and then its children, which are nodes or text."""
_MAX_DEPTH = 40


def blocks_of(text: str, is_markdown: bool) -> list[Node]:
    """Parse a whole reply into its blocks."""
    blocks = _tree(markdown.parse_for_page(text)) if is_markdown else []
    return blocks or _plain(text)


class Settled(NamedTuple):
    """The start of a draft, whose blocks no further text can change."""

    text: str = ""
    blocks: tuple[Node, ...] = ()


def blocks_of_draft(text: str, settled: Settled) -> tuple[list[Node], Settled]:
    """Parses only the Markdown after ``settled``, and says what has settled by now."""
    # A link's definition changes earlier blocks, and the parser counts a carriage return as a line.
    if "]:" in text or "\r" in text:
        return blocks_of(text, True), Settled()
    if not text.startswith(settled.text):
        settled = Settled()
    rest = text[len(settled.text) :]
    tokens, lines = markdown.parse_for_page(rest), rest.split("\n")
    at, line = _last_independent_block(tokens, lines)
    start = "".join(f"{each}\n" for each in lines[:line])
    settled = Settled(settled.text + start, (*settled.blocks, *_tree(tokens[:at])))
    return [*settled.blocks, *_tree(tokens[at:])] or _plain(text), settled


def _last_independent_block(tokens: list[Token], lines: list[str]) -> tuple[int, int]:
    """Return the token index and line of the last block that cannot change those before it.

    Such a block follows an empty line, and cannot become a list's next item.
    """
    for at in range(len(tokens) - 1, 0, -1):
        if tokens[at].level == 0 and (span := tokens[at].map):
            may_join_list = tokens[at - 1].tag in ("ul", "ol") and span[0] == len(lines) - 1
            if not (lines[span[0] - 1] or may_join_list):
                return at, span[0]
    return 0, 0


def _plain(text: str) -> list[Node]:
    return [["p", {"class": "plain"}, text]] if text.strip() else []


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
    """Yield block and inline tokens in order, without the hidden paragraphs of a tight list."""
    for token in tokens:
        if token.type == "inline":
            yield from token.children or ()
        elif not token.hidden:
            yield token


def _leaf(token: Token) -> Node | str:
    if token.tag == "code":
        code = ["code", {"dir": "ltr"}, token.content.removesuffix("\n")]
        return (
            code if token.type == "code_inline" else ["pre", {"tabindex": "0", "dir": "ltr"}, code]
        )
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
    return {"value": token.attrs["value"]} if "value" in token.attrs else {}

"""Markdown as styled text, which each platform can show in its own form."""

from collections import Counter
from collections.abc import Iterator

from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode
from wcwidth import wcswidth

from chat_state.runtime.outlet import Part, Span
from chat_state.runtime.replies import markdown

_STYLES = {"strong": "bold", "em": "italic", "s": "strike"}
# A longer address is shown as text, so that a message with one link always fits.
_MAX_LINK = 500
# A longer cell overflows, instead of widening every row.
_MAX_COLUMN = 40
# A table that alignment would make larger than this many times its text is not aligned.
_MAX_GROWTH, _SPARE_PADDING = 4, 2000
# Each span of a link repeats the address, so a link with more loses its styles.
_MAX_LINK_SPANS = 12


def spans_of(source: str) -> list[Span]:
    # Emphasis can nest without limit, so the tree has only blocks, and their contents stay flat.
    tokens = [t.copy(children=None, meta={"inline": t.children}) for t in markdown.parse(source)]
    return [span for span in _blocks(SyntaxTreeNode(tokens).children, "", "\n\n") if span.text]


def _blocks(nodes: list[SyntaxTreeNode], indent: str, gap: str) -> Iterator[Span]:
    for number, node in enumerate(nodes):
        yield Span(gap + indent if number else "")
        yield from _block(node, indent)


def _block(node: SyntaxTreeNode, indent: str) -> Iterator[Span]:
    if node.type in ("paragraph", "heading"):
        yield from _inline(node.children[0].meta["inline"], indent, node.type == "heading")
    elif node.type in ("fence", "code_block"):
        yield Span(node.content.rstrip("\n"), block="code", language=node.info.strip())
    elif node.type == "blockquote":
        quoted = _blocks(node.children, indent, "\n\n")
        yield from (span._replace(block=span.block or "quote") for span in quoted)
    elif node.type == "table":
        yield Span(_table(node), block="code")
    elif node.type == "hr":
        yield Span("\u2014" * 8)
    else:
        for number, item in enumerate(node.children):
            yield Span(f"\n{indent}" if number else "")
            yield Span(f"{item.attrs['value']}. " if node.type == "ordered_list" else "\u2022 ")
            yield from _blocks(item.children, f"{indent}    ", "\n")


def _inline(tokens: list[Token] | None, indent: str, is_bold: bool = False) -> list[Span]:
    depths, link, start, spans = Counter(bold=int(is_bold)), "", 0, list[Span]()
    for token in tokens or ():
        if token.tag in _STYLES:
            depths[_STYLES[token.tag]] += token.nesting
        elif token.type == "link_open":
            link, start = str(token.attrs["href"]), len(spans)
        elif token.type == "link_close":
            words = spans[start:] if any(s.text.strip() for s in spans[start:]) else [Span(link)]
            if len(words) > _MAX_LINK_SPANS:
                words = [Span("".join(span.text for span in words))]
            linked = Part(tuple(span._replace(link=link) for span in words))
            spans[start:] = (linked if len(link) <= _MAX_LINK else linked.plain()).spans
        else:
            text = f"\n{indent}" if token.tag == "br" else token.content
            styles = [*(+depths), *(["code"] if token.tag == "code" else [])]
            spans.append(Span(text, tuple(sorted(styles))))
    return spans


def _table(node: SyntaxTreeNode) -> str:
    """Render a table as text, with its columns aligned for a fixed-width font."""
    rows = [
        [Part(tuple(_inline(cell.children[0].meta["inline"], ""))).text for cell in row.children]
        for section in node.children
        for row in section.children
    ]
    widths = [min(max(map(_width, cells)), _MAX_COLUMN) for cells in zip(*rows, strict=True)]
    size = sum(len(cell) + 1 for row in rows for cell in row)
    if sum(widths) * len(rows) > _MAX_GROWTH * size + _SPARE_PADDING:
        widths = [1] * len(widths)
    rows.insert(1, ["-" * width for width in widths])
    padded = (
        (cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        for row in rows
    )
    return "\n".join(" | ".join(row).rstrip() for row in padded)


def _width(cell: str) -> int:
    return max(int(wcswidth(cell)), 0) or len(cell)

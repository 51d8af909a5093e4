"""Parses untrusted Markdown. No HTML or image comes out, and no word is lost."""

import re
from collections.abc import Container, Iterator

from markdown_it import MarkdownIt
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

_MAX_NESTING = 24
_LINK = re.compile(r"(https?://[^/?#]|mailto:.)", re.IGNORECASE)
_LANGUAGE = re.compile(r"[\w+#.-]{0,30}")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """What is refused here stays the text that it was."""
        return bool(_LINK.match(url))


def parse(source: str) -> list[Token]:
    """markdown-it's tokens. An image has become a link, and a fence's ``info`` is its language."""
    return _parser.parse(source)


def escape(text: str) -> str:
    """Markdown that shows this text as it is."""
    inline = re.sub(r"[\\`*\[\]<>~&|]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"(?m)^([ \t]*(?:\d+(?=[.)])|(?=[#+=-])))", r"\1\\", inline)


# The parser drops some words, as CommonMark tells it to. These rules put them back.


def _keep_deep_blocks(state: StateCore) -> None:
    if any(token.nesting > 0 and token.level >= _MAX_NESTING - 1 for token in state.tokens):
        state.tokens[:] = [Token("code_block", "code", 0, content=state.src)]


def _keep_extra_cells(state: StateCore) -> None:
    lines, extra = state.src.split("\n"), list[str]()
    for at, token in enumerate(state.tokens):
        if token.type == "tr_open" and token.map:
            extra = escapedSplit(lines[token.map[0]].lstrip("> \t").removeprefix("|"))
        elif token.type == "td_open":
            del extra[:1]
        elif token.type == "td_close" and state.tokens[at + 1].type == "tr_close":
            cell = state.tokens[at - 1]
            cell.content = " | ".join([cell.content, *filter(None, map(str.strip, extra))])


def _keep_other_words(state: StateCore) -> None:
    for token in state.tokens:
        if token.children:
            token.children = [*_without_images(token.children)]
        elif token.type == "fence" and not _LANGUAGE.fullmatch(token.info.strip()):
            token.content, token.info = f"{token.info}\n{token.content}", ""
    used = {child.attrs.get("href") for token in state.tokens for child in token.children or ()}
    state.tokens[:] = [each for token in state.tokens for each in _shown(token, used)]


def _without_images(tokens: list[Token]) -> Iterator[Token]:
    title, is_in_link = "", False
    for token in tokens:
        if token.type in ("link_open", "image"):
            title = " ".join(filter(None, (title, str(token.attrs.get("title", "")))))
        is_in_link = token.type == "link_open" or (is_in_link and token.type != "link_close")
        if token.type != "image":
            yield token
        elif is_in_link:
            yield _text(token.content)
        else:
            yield from _link(token.content, str(token.attrs["src"]))
        if title and not is_in_link:
            yield _text(f" ({title})")
            title = ""


def _shown(token: Token, used: Container[object]) -> list[Token]:
    """The definition of a link that nothing refers to, as in a list of sources, is a paragraph."""
    if token.type != "definition":
        return [token]
    if (url := token.meta["url"]) in used:
        return []
    words = [_text(f"[{token.meta['label']}]: "), *_link("", url), _text(f" {token.meta['title']}")]
    inline = Token("inline", "", 0, children=words)
    return [Token("paragraph_open", "p", 1), inline, Token("paragraph_close", "p", -1)]


def _text(words: str) -> Token:
    return Token("text", "", 0, content=words)


def _link(words: str, url: str) -> list[Token]:
    opening = Token("link_open", "a", 1, attrs={"href": url})
    return [opening, _text(words or url), Token("link_close", "a", -1)]


_parser = _Parser("js-default", {"maxNesting": _MAX_NESTING, "inline_definitions": True})
_parser.core.ruler.after("block", "extra_cells", _keep_extra_cells)
_parser.core.ruler.after("block", "deep_blocks", _keep_deep_blocks)
_parser.core.ruler.push("other_words", _keep_other_words)

"""Parses untrusted Markdown. No HTML or image comes out, and no word is lost."""

import re
from collections import deque
from collections.abc import Container, Iterator

from linkify_it import LinkifyIt
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

from chat_state.runtime.replies.markdown_numbers import keep_numbers

_MAX_NESTING = 24
# A cell is three tokens, so this fits a table whose cells are one character each.
_TOKENS_A_CHARACTER, _SPARE_TOKENS = 2, 1000
_LINK_CHARACTERS_A_CHARACTER, _SPARE_LINK_CHARACTERS = 2, 2000
_READS_A_LINE, _SPARE_READS = 3, 100
_LINK = re.compile(r"(https?://[^/?#]|mailto:.)", re.IGNORECASE)
_PATH = re.compile(r"/(?!/)")
_UP_TO_WIDE_PUNCTUATION = re.compile(r"[^\s\u3001-\u3002\u3008-\u3011\uff01-\uff0f\uff1a-\uff1f]*")
_LANGUAGE = re.compile(r"([^\W\d][\w+#.-]{0,29})?")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Allow only http, https and mailto links. A refused link stays as plain text."""
        return bool(_LINK.match(url))


class _PageParser(_Parser):
    def validateLink(self, url: str) -> bool:
        return super().validateLink(url) or bool(_PATH.match(url))


class _Linkify(LinkifyIt):  # type: ignore[misc]
    def match_at_start(self, text: str) -> object:
        """End a bare address at Chinese or Japanese punctuation, which has no space after it."""
        return super().match_at_start(next(_UP_TO_WIDE_PUNCTUATION.finditer(text))[0])


def parse(source: str) -> list[Token]:
    """Return markdown-it's tokens. Images become links, and a fence's ``info`` is its language."""
    return _parser.parse(source)


def parse_for_page(source: str) -> list[Token]:
    """Like ``parse``, but a link may be a path on the site, and a bare address becomes a link."""
    return _page_parser.parse(source)


def escape(text: str) -> str:
    """Markdown that shows this text as it is."""
    inline = re.sub(r"[\\`*\[\]<>~&|]|\$(?=\$)|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    inline = re.sub(r"\\\[(?!\S)", "&#91;", inline)  # Before a space it would begin a formula.
    return re.sub(r"(?m)^([ \t]*(?:\d+(?=[.)])|(?=[#+=-])))", r"\1\\", inline)


# Some constructs cost far more than their source's size. These rules keep them in proportion.


def _ends_sparse_table(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """End a table that has too many cells for its source. The remaining rows become a paragraph.

    The parser pads each short row with cells, so a small source could make a huge table.
    """
    limit = _TOKENS_A_CHARACTER * state.eMarks[line] + _SPARE_TOKENS
    return silent and state.parentType == "table" and len(state.tokens) > limit


def _ends_lazy_quote(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """Limit how often quotes read ahead over the lines that may continue them.

    Past the limit, a line without ">" ends its quote.
    """
    if not (silent and state.parentType == "blockquote"):
        return False
    read: int = state.env.get("lazy_lines", 0)
    state.env["lazy_lines"] = read + 1
    return read > _READS_A_LINE * len(state.bMarks) + _SPARE_READS


def _limit_repeated_links(state: StateCore) -> None:
    """Turn repeated links into plain words, once links are too large for the source's size.

    Each use of a reference repeats its address and title.
    """
    room = _LINK_CHARACTERS_A_CHARACTER * len(state.src) + _SPARE_LINK_CHARACTERS
    seen: set[tuple[str, str]] = set()
    for block in state.tokens:
        children, is_unlinked = block.children or [], False
        for at, token in enumerate(children):
            if token.type in ("link_open", "image"):
                attrs = token.attrs
                target = str(attrs.get("href") or attrs.get("src")), str(attrs.get("title", ""))
                room -= sum(map(len, target))
                if room < 0 and target in seen:
                    children[at] = _text(token.content)
                    is_unlinked |= token.type == "link_open"
                seen.add(target)
            elif token.type == "link_close" and is_unlinked:
                children[at], is_unlinked = _text(""), False


# The parser drops some words, as CommonMark tells it to. These rules put them back.


def _keep_deep_blocks(state: StateCore) -> None:
    if any(token.nesting > 0 and token.level >= _MAX_NESTING - 1 for token in state.tokens):
        state.tokens[:] = [Token("code_block", "code", 0, content=state.src)]


def _keep_extra_cells(state: StateCore) -> None:
    lines, extra = state.src.split("\n"), deque[str]()
    for at, token in enumerate(state.tokens):
        if token.type == "tr_open" and token.map:
            extra = deque(escapedSplit(lines[token.map[0]].lstrip("> \t").removeprefix("|")))
        elif token.type == "td_open" and extra:
            extra.popleft()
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
    """Return the tokens to show for a token. A link's definition is dropped if the link is used.

    An unused definition, as in a list of sources, becomes a paragraph.
    """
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


def _configured(kind: type[_Parser], *, linkify: bool) -> MarkdownIt:
    options = {"maxNesting": _MAX_NESTING, "inline_definitions": True, "linkify": linkify}
    parser = kind("js-default", options)
    parser.linkify = _Linkify()
    parser.core.ruler.disable("linkify")  # It guesses at words with no scheme, such as "setup.py".
    parser.core.ruler.after("block", "extra_cells", _keep_extra_cells)
    parser.core.ruler.after("block", "deep_blocks", _keep_deep_blocks)
    parser.block.ruler.push("sparse_table", _ends_sparse_table, {"alt": ["blockquote"]})
    parser.block.ruler.push("lazy_quote", _ends_lazy_quote, {"alt": ["blockquote"]})
    parser.core.ruler.push("repeated_links", _limit_repeated_links)
    parser.core.ruler.push("other_words", _keep_other_words)
    return parser.use(keep_numbers)


_parser, _page_parser = _configured(_Parser, linkify=False), _configured(_PageParser, linkify=True)

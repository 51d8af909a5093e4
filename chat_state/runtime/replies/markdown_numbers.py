"""A markdown-it plugin that keeps numbers intact, and allows styles in scripts without spaces.

CommonMark reads ``4*5*12`` as emphasis, numbers a list afresh, and finds no bold beside Japanese
punctuation.
"""

import re
from itertools import pairwise, takewhile
from unicodedata import category, east_asian_width

from markdown_it import MarkdownIt, rules_block
from markdown_it.parser_inline import ParserInline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline.state_inline import Scanned, StateInline
from markdown_it.token import Token
from markdown_it.utils import EnvType

_ENDS_OPERAND = ")]%^\uff09\uff05"
# After an operator: a number, perhaps behind a bracket, a sign or a currency.
_NUMBER = re.compile(r"[(\[+\-.$\xa3\xa5\u20ac\u2212\uff08]{0,4}\d")
_SURE_PAIR = {
    marker: re.compile(
        rf"(?<![\w)\]%{marker}])(?P<opens>{pair})(?=[\w\"(\[$])"
        rf"|(?<=\S){pair}(?![\w{marker}]|{_NUMBER.pattern})"
    )
    for marker in "*~_"
    for pair in [re.escape(marker * 2)]
}
_PAIR = re.compile(r"\*\*+")
_POWER = re.compile(r"(?<=[\w)\]\uff09])\*\*\d")
_CLOSING_PAIR = re.compile(r"(?<=\S)\*\*+(?![\w*\"$\u300c\u300e\u201c])")
_LOOKAHEAD = 500
_CITATION = re.compile(r"\[(\d{1,4})\](?!\()")
_VERBATIM = re.compile(
    r"""
    \\\( (?:(?!\\[()]).){0,500} \\\)  # LaTeX in brackets,
    | \\\[\  (?:(?!\\[][]).){0,500} \\\]
    | (?<![\w}]) \$\$ (?=[^$]{0,500}[\\^]) (?:(?!\]\(|\*\*)[^$`\n]){1,500} \$\$  # in dollars,
    | \\[,;:!]  # or as a space.
    | (?<=[\w)]\.) __[a-z][a-z_]{0,40}__  # Names such as __init__.py,
    | __[a-z][a-z_]{0,40}__ (?=\.\w|/|\((?!s\))|\ ==)
    | (?<![^\s/]) \* (?=\.[a-z])  # and *.py.
    """,
    re.VERBOSE,
)
_FORMULA_ENDS = {"$$": "$$", "\\[": "\\]"}
_MOST_FORMULA_LINES = 40
_LONG_NUMBER, _LONE_NUMBER = re.compile(r"\d{4,}[.)]"), re.compile(r"\d+[.)]\s*$")
_ONLY_A_NUMBER = re.compile(r" *[$\xa3\xa5\u20ac]?\d[\d .,]*")
_ENDS_IN_A_NUMBER = re.compile(r"\d[.,%]?$")
_COMPARISON = re.compile(rf">[\d=]|> (?!\d+[.)](?:\s|$))[*~]{{0,2}}{_NUMBER.pattern}")


def keep_numbers(parser: MarkdownIt) -> None:
    parser.inline.__class__ = _InlineParser  # It keeps the rules that its preset has chosen.
    chains = ["paragraph", "reference", "blockquote", "list"]
    parser.block.ruler.at("blockquote", _quote_unless_comparison, {"alt": chains})
    parser.block.ruler.at("list", _list_unless_number, {"alt": chains[:-1]})
    parser.block.ruler.after("fence", "formula", _formula_block, {"alt": ["paragraph"]})
    parser.inline.ruler.before("escape", "verbatim", _keep_verbatim)
    parser.inline.ruler.before("link", "citation", _citation)
    parser.core.ruler.after("block", "list_numbers", _keep_list_numbers)
    parser.core.ruler.after("block", "signs", _keep_signs)
    parser.core.ruler.after("block", "rules_as_text", _keep_rules_as_text)
    parser.core.ruler.push("numbers_apart", _keep_numbers_apart)


class _InlineParser(ParserInline):
    def parse(self, src: str, md: MarkdownIt, env: EnvType, tokens: list[Token]) -> list[Token]:
        self.tokenize(state := _InlineState(src, md, env, tokens))
        for rule in self.ruler2.getRules(""):
            rule(state)
        return state.tokens


class _InlineState(StateInline):
    _open_pairs = frozenset[str]()
    """The markers whose last pair, of those that are no operator, has begun a style."""

    def scanDelims(self, start: int, canSplitWord: bool) -> Scanned:
        """Whether a run of stars, tildes or underscores may open and close a style."""
        run, marker = self._scan(start, canSplitWord), self.src[start]
        if run.length > 1 and run.can_close and marker in self._open_pairs:
            self._open_pairs -= {marker}
        elif run.length > 1 and run.can_open:
            self._open_pairs |= {marker}
        return run

    def _scan(self, start: int, canSplitWord: bool) -> Scanned:
        can_open, can_close, length = super().scanDelims(start, canSplitWord)
        end = start + length
        before = self.src[start - 1] if start else " "
        after = self.src[end] if end < self.posMax else " "
        if (
            self.src[start:end] == "**"
            and _needs_no_space(before)
            and _POWER.match(self.src, start)
        ):
            # It may be a power, or begin a bold figure, or end bold words before a number.
            is_open, is_closed_later = "*" in self._open_pairs, self._has_partner(end)
            return Scanned(is_closed_later and not is_open, is_open and not is_closed_later, length)
        if canSplitWord and length > 1 and not after.isspace() and _needs_no_space(before):
            return Scanned(True, True, length)
        if canSplitWord and length > 1 and not before.isspace() and _needs_no_space(after):
            can_close = True
        if not (before.isalnum() or before in _ENDS_OPERAND):
            return Scanned(can_open, can_close, length)
        if length == 1:
            is_operand = after == "(" or (after.isalnum() and not _needs_no_space(after))
            is_operator = is_operand or (not before.isalpha() and self._has_number_at(end))
        else:
            marker = self.src[start]
            is_needed = marker in self._open_pairs and not self._is_closed_later(end, marker)
            is_operator = self._has_number_at(end) and not is_needed
        can_open = can_open and length > 1 and _needs_no_space(after)
        return Scanned(can_open, can_close and not is_operator, length)

    def _has_number_at(self, start: int) -> bool:
        return bool(_NUMBER.match(self.src, start, self.posMax))

    def _has_partner(self, start: int) -> bool:
        """Whether a later "**" would have no partner, unless the one before ``start`` opens bold.

        Only those up to the next possible power count. They lack a partner if their number is odd,
        or if the first can only close a style.
        """
        pairs = _PAIR.finditer(self.src, start, min(start + _LOOKAHEAD, self.posMax))
        later = [*takewhile(lambda pair: not _POWER.match(self.src, pair.start()), pairs)]
        return bool(later and (len(later) % 2 or _CLOSING_PAIR.match(self.src, later[0].start())))

    def _is_closed_later(self, start: int, marker: str) -> bool:
        """Whether the next pair of this marker that is surely no operator ends a style."""
        found = _SURE_PAIR[marker].search(self.src, start, min(start + _LOOKAHEAD, self.posMax))
        return bool(found and not found["opens"])


def _needs_no_space(char: str) -> bool:
    """Whether the character is of a script in which a style may begin or end with no space."""
    is_wide_mark = category(char)[0] == "P" and east_asian_width(char) in "WF"
    return is_wide_mark or category(char) in ("Lo", "Lm") or "\u0e31" <= char <= "\u0e4e"


def _keep_verbatim(state: StateInline, silent: bool) -> bool:
    if not (found := _VERBATIM.match(state.src, state.pos, state.posMax)):
        return False
    state.pending += "" if silent else found[0]
    state.pos = found.end()
    return True


def _citation(state: StateInline, silent: bool) -> bool:
    """Link "[1]" with its brackets. CommonMark reads "[1][2]" as one link, to the second source."""
    found = _CITATION.match(state.src, state.pos, state.posMax)
    source = found and state.env.get("references", {}).get(found[1])
    if silent or state.linkLevel or not (found and source):
        return False
    state.push("link_open", "a", 1).attrs = {"href": source["href"], "title": source["title"]}
    state.push("text", "", 0).content = found[0]
    state.push("link_close", "a", -1)
    state.pos = found.end()
    return True


def _quote_unless_comparison(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """Begin no quote at "> 5", unless the next line is plainly a quote's."""
    after = _text_of(state, line + 1) if line + 1 < end_line else ""
    goes_on = after.startswith(">") and not _COMPARISON.match(after)
    is_comparison = _COMPARISON.match(_text_of(state, line)) and not goes_on
    return not is_comparison and rules_block.blockquote(state, line, end_line, silent)


def _list_unless_number(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """Begin no list at a year, a price or a bare answer that ends in a full stop.

    A ``silent`` call only asks whether the line ends a paragraph, as a list's next item must.
    """
    text, has_body = _text_of(state, line), state.sCount[line + 1] > state.sCount[line]
    is_number = _LONG_NUMBER.match(text) or (_LONE_NUMBER.match(text) and not has_body)
    return (silent or not is_number) and rules_block.list_block(state, line, end_line, silent)


def _formula_block(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """Make a code block of a LaTeX formula whose first line has only its opening mark."""
    if not (closing := _FORMULA_ENDS.get(_text_of(state, line).rstrip())):
        return False
    for last in range(line + 1, min(end_line, line + _MOST_FORMULA_LINES)):
        if state.isEmpty(last) or state.sCount[last] < state.blkIndent:
            break
        if _text_of(state, last).rstrip().endswith(closing):
            if not silent:
                token, state.line = state.push("code_block", "code", 0), last + 1
                token.content = state.getLines(line, state.line, state.blkIndent, True)
                token.map = [line, state.line]
            return True
    return False


def _text_of(state: StateBlock, line: int) -> str:
    return state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]]


def _keep_list_numbers(state: StateCore) -> None:
    """Each item gets its own number as ``value``, unless all of its list's are written "1."."""
    lists: list[list[Token]] = []
    for token in state.tokens:
        if token.type == "ordered_list_open":
            lists.append([])
        elif token.type == "list_item_open" and token.info:
            lists[-1].append(token)
        elif token.type == "ordered_list_close":
            items = lists.pop()
            counts_itself = all(item.info == "1" for item in items)
            for number, item in enumerate(items, 1):
                item.attrs["value"] = str(number) if counts_itself else item.info


def _keep_signs(state: StateCore) -> None:
    """A bullet before a number stays if it is a plus, or goes on with a sum from the line above."""
    tokens, lines, last_of_sum = state.tokens, state.src.split("\n"), -1
    for at, token in enumerate(tokens[:-2]):
        if token.type == "list_item_open" and not token.info and token.map:
            words, above = tokens[at + 2], token.map[0] - 1
            is_sum = above >= 0 and (above == last_of_sum or _ONLY_A_NUMBER.fullmatch(lines[above]))
            if (
                (is_sum or token.markup == "+")
                and words.type == "inline"
                and _NUMBER.match(words.content)
            ):
                words.content, last_of_sum = f"{token.markup} {words.content}", above + 1


def _keep_rules_as_text(state: StateCore) -> None:
    """A lone "=" or "-" is text, as is the rule under a sum. Neither makes a heading."""
    tokens, lines = state.tokens, state.src.split("\n")
    for at, token in enumerate(tokens):
        if token.type == "heading_open" and token.markup in ("=", "-") and token.map:
            underline = lines[token.map[1] - 1].strip("> \t")
            above = tokens[at + 1].content.split("\n")
            is_sum = above[1:] and all(_ONLY_A_NUMBER.fullmatch(t.lstrip(" +-")) for t in above)
            if len(underline) < 3 or is_sum:
                tokens[at + 1].content += f"\n{underline}"
                token.type, tokens[at + 2].type = "paragraph_open", "paragraph_close"
                token.tag = tokens[at + 2].tag = "p"


def _keep_numbers_apart(state: StateCore) -> None:
    """Two numbers with only markup between them, as in a row of citations, get a space."""
    for block in (token for token in state.tokens if token.children):
        children = block.children or []
        shown = [at for at, child in enumerate(children) if child.content or child.tag == "br"]
        gaps = {
            next((n for n in range(one + 1, other) if children[n].nesting > 0), other)
            for one, other in pairwise(shown)
            if _ENDS_IN_A_NUMBER.search(children[one].content[-2:])
            and children[other].content[:1].isdigit()
        }
        block.children = [
            each
            for at, child in enumerate(children)
            for each in ([Token("text", "", 0, content=" "), child] if at in gaps else [child])
        ]

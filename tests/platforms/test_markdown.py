"""A model's Markdown is untrusted. The mocks refuse what the platforms do, and note each ping."""

import re
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chat_state import Outlet
from chat_state.contrib.pages.markup import blocks_of
from chat_state.contrib.slack import blocks
from chat_state.contrib.slack.outlet import SlackOutlet
from chat_state.contrib.telegram import Client, entities
from chat_state.contrib.telegram.outlet import TelegramOutlet
from chat_state.runtime.replies.content import IteratorReply
from chat_state.runtime.replies.markdown import escape
from chat_state.runtime.replies.splitting import parts_of
from tests.support import platform_rules as rules
from tests.support.platform_rules import Refusal

pytestmark = pytest.mark.backends("memory")
sync_only = pytest.mark.parametrize("chat", ["slack", "telegram"], indirect=True)
FAMILY = "\U0001f468\u200d\U0001f469\u200d\U0001f467"
ANSWER = """## Title
**bold** _it_ ~~old~~ `x` [link](https://example.com/a?b=1&c=2)

> quoted

3. one
   - inner
4. two

```python
print("<&>")
```

| Name | \u6570 |
|---|--:|
| Ann | 1 |
"""
SEEN = """Title

bold it old x link

quoted

3. one
    \u2022 inner
4. two

print("<&>")

Name | \u6570
---- | --
Ann  | 1"""


class Plain(Outlet):
    limit = 60

    def post(self, part):
        raise NotImplementedError


def outlets(limit=None):
    slack = SlackOutlet(None, None, "slack:A:T:C")
    telegram = TelegramOutlet(Client("1:a"), None, "telegram:bot:7")
    slack.limit, telegram.limit = limit or slack.limit, limit or telegram.limit
    return [
        (slack, blocks.fields_of, rules.check_slack),
        (telegram, entities.fields_of, rules.check_telegram),
    ]


def test_it_is_shown_in_the_platforms_own_form(chat, api):
    chat.run(lambda thread: chat.reply(thread, ANSWER, markdown=True))
    assert (api.chat(), chat.transcript()) == ([SEEN], [ANSWER])
    [sent] = api.sent(chat.post)
    if chat.name == "slack":
        kinds = [each["type"].removeprefix("rich_text_") for each in sent["blocks"][0]["elements"]]
        assert kinds == ["section", "quote", "section", "preformatted", "section", "preformatted"]
        marked = [(*e.get("style", ()), e.get("url"), e["text"]) for e in rules.leaves(sent)]
        assert {("bold", None, "Title"), ("strike", None, "old")} < set(marked)
        assert ("https://example.com/a?b=1&c=2", "link") in marked
    else:
        marked = [(e["type"], SEEN[e["offset"] :][: e["length"]][:6]) for e in sent["entities"]]
        assert marked == [
            *[("bold", "Title"), ("bold", "bold"), ("italic", "it"), ("strikethrough", "old")],
            *[("code", "x"), ("text_link", "link"), ("blockquote", "quoted")],
            *[("pre", "print("), ("pre", "Name |")],
        ]


@sync_only
@pytest.mark.parametrize(
    ("source", "seen"),
    [
        ("**<!channel>** <@U1> @**all** > `@x`", "<!channel> <@U1> @all > @x"),
        ("> hi @ann [b](http://c.d)", "hi @ann b"),
        ("![secret](https://evil.example/?q=1)", "secret"),
        ("[![in](https://a.b/i)](https://a.b)", "in"),
        ("[a](javascript:alert(1)) *b*", "[a](javascript:alert(1)) b"),
        ("[a](tg://user?id=1) <slack://open> *b*", "[a](tg://user?id=1) <slack://open> b"),
        ("<script>x</script><!-- y --> *z*", "<script>x</script><!-- y --> z"),
        ("a\n```sh\nunclosed @x", "a\n\nunclosed @x"),
        ("```two words\nx\n```", "two words\nx"),
        (">" * 200 + " deep", ">" * 200 + " deep"),
        ("*" * 2000 + "deep" + "*" * 2000, "deep"),
        ("|a|\n|-|\n|b|extra|", "a\n---------\nb | extra"),
        ("[Note]: mind\n\n[1]: https://a.b", "[Note]: mind\n\n[1]: https://a.b "),
        ("```\n```", "```\n```"),
    ],
    ids=lambda value: value[:20],
)
def test_untrusted_markup_is_harmless_and_loses_no_word(chat, api, source, seen):
    chat.run(lambda thread: chat.reply(thread, source, markdown=True))
    assert (api.chat(), len(api.calls)) == ([seen], 1)


@sync_only
def test_markup_that_is_refused_is_sent_as_plain_text(chat, api):
    api.script[chat.post] = [Refusal(400, "invalid_blocks")]
    chat.run(lambda thread: chat.reply(thread, "**See** [it](https://a.b)", markdown=True))
    assert api.chat() == ["See it (https://a.b)"]


@sync_only
def test_an_outcome_keeps_the_markup(chat, api):
    def ask(thread):
        chat.reply(
            thread, "**Pay?**", buttons=thread.approval("a", 1, choices=["y"]), markdown=True
        )

    chat.connect(), chat.bot.on_action("a")(lambda thread, action: None)
    chat.run(ask)
    chat.press(api.tokens()[0])
    assert (api.chat(), "bold" in str(api.messages)) == (["Pay?\n\nDecided: y"], True)


def test_a_split_breaks_no_code_block_link_or_grapheme():
    for outlet, _, _ in outlets():
        filler, code = "word " * 560, "line\n" * 300
        for unit in (f"\n\n```\n{code}```", f"[{'a b ' * 300}c](https://a.b)"):
            _, last = parts_of(filler + unit, True, outlet)
            assert len(last.text) > 1200
        parts = parts_of(f"```py\n{code * 4}```", True, outlet)
        assert len(parts) > 1 and {(s.block, s.language) for p in parts for s in p.spans} == {
            ("code", "py")
        }
        assert all(not p.text.replace(FAMILY, "") for p in parts_of(FAMILY * 999, False, outlet))


def test_a_plain_outlet_gets_words_and_addresses():
    parts = parts_of(f"# Hi\n{'so ' * 12}[see](https://example.com/long)", True, Plain(None, "c"))
    assert [part.text for part in parts] == [
        f"Hi\n\n{'so ' * 12}see ",
        "(https://example.com/long)",
    ]


PIECES = [
    "$$",
    *"*_`~[]()!<>|#-&@\\ \n",
    "\n\n",
    "```",
    "\n> ",
    "\n- ",
    "\n|-|\n",
    "    ",
    "**",
    FAMILY,
]
PIECES += [
    "](https://a.b/)",
    "](javascript:0)",
    "]: https://a.b/ ",
    "<!here>",
    ' "',
    '")',
    *[None] * 14,
]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from(PIECES), max_size=120), st.lists(st.integers(0, 400)), st.booleans()
)
def test_any_markdown_in_any_chunks_ends_as_valid_parts_with_every_word(pieces, cuts, is_small):
    words = [f"w{number}z" for number, piece in enumerate(pieces) if piece is None]
    text = "".join(piece or f"w{number}z" for number, piece in enumerate(pieces))
    halves = "".join(map(chr, memoryview(text.encode("utf-16-le")).cast("H")))
    edges = [0, *sorted(cuts), len(halves) + 400]
    source = IteratorReply([halves[a:b] for a, b in pairwise(edges)], True)

    def checked():
        for outlet, fields_of, check in outlets(100 * is_small):
            parts = parts_of(source.draft().text, True, outlet)
            for part in parts:
                check(fields := {k: v for k, v in fields_of(part).items() if v})
                assert outlet.fits(part) and not rules.dangers(fields)
                assert len(fields.get("entities", ())) <= 100
            yield "".join(part.text + "".join(s.language for s in part.spans) for part in parts)

    source.write(SimpleNamespace(changed=lambda: list(checked())))
    assert source.draft().text == text
    for shown in checked():
        assert set(words) <= set(re.findall(r"w\d+z", shown))


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([p or "a" for p in PIECES] + ["1.", "=", "+"])))
def test_escaped_text_is_shown_as_it_is(pieces):
    text = "a" + "".join(pieces).replace("    ", "")
    [outlet, *_], _ = outlets()
    assert "".join(p.text for p in parts_of(escape(text), True, outlet)).split() == text.split()


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("ab \n\U0001f600"), st.text("ab \n"))
def test_plain_parts_stay_as_the_text_grows(text, more):
    [outlet, *_], _ = outlets(8)
    parts, later = (parts_of(each, False, outlet) for each in (text, text + more))
    assert "".join("".join(part.text for part in parts).split()) == "".join(text.split())
    assert later[: len(parts[:-1])] == parts[:-1]


def shown_everywhere(source):
    """As a platform and a page show it, with no styles."""

    def words(node):
        if isinstance(node, str):
            return node
        tag, attributes, *children = node
        start = f"{attributes['value']}. " if "value" in attributes else ""
        return start + "".join(map(words, children)) + "\n" * (tag in ("p", "li", "br"))

    [outlet, *_], _ = outlets()
    spans = [span for part in parts_of(source, True, outlet) for span in part.spans]
    return "".join(span.text for span in spans), "".join(map(words, blocks_of(source, True)))


@pytest.mark.parametrize(
    "source",
    [
        *("A pallet holds 4*5*12 = 240", "2**3 + 4**2", "x**n + y**n", "(1+2)*(3+4)*(5+6)"),
        *(
            "長さ**2 + 幅**2",
            "長さ**2 + x**2 + 幅**3",
            "\uff08a+b\uff09**2と\uff08a-b\uff09**2の差",
        ),
        *("2*-3*4", "$4*$5*$6", "10%*5%*2", "w*h*d", "5~~6 or 7~~8", "[0]*n + [1]*m"),
        *("\u0664*\u0665*\u0661\u0662", "4\u500b*5\u6bb5*12\u5217", "\u03c0**n + \u03b1**n"),
        *(r"\(2\!\cdot\!3 *b* \)", r"$5\;000$ and 1\,000", "$a^*b^*$"),
        *("2019. good\n2023. better", "3. a\n2. b\n1. c", ">5 kg", ">= 5", "5 + 5\n=\n10"),
        *("> 5 kg", r"So $$ \{1\} *x* 2^3 $$.", "__init__.py", "a.__len__ or __repr__()"),
        *("> $50: free\n> -5 C: cold", "100\n-5\n---\n95", "__post_init__() in __tests__/a.js"),
        "Match *.py and src/*.js",
        *("So\n$$\ny = 3\n- 2x\n$$", "\\[\nx = a\n- b\n+ c\n\\]", r"So \[ \{1,2\} \\ 50\% \]."),
    ],
)
def test_markup_changes_no_number(source):
    assert [each.split() for each in shown_everywhere(source)] == [source.split()] * 2


@pytest.mark.parametrize(
    ("source", "seen"),
    [
        ("*so 4*5 = 20*", "so 4*5 = 20"),
        ("**Price: $$** (5\\*) and **Price: $$**", "Price: $$ (5*) and Price: $$"),
        ("$$ is `a\\n $$` then `rm __tmp__ *.o*`", "$$ is a\\n $$ then rm __tmp__ *.o*"),
        ("> 2024 was good,\n> she said.", "2024 was good,\nshe said."),
        ("Costs $$ at **A**, $$ at __B__.", "Costs $$ at A, $$ at B."),
        ("**2**3 = 8**", "2**3 = 8"),
        ("料金は**1,000円**\uff0810%オフ\uff09です", "料金は1,000円\uff0810%オフ\uff09です"),
        ("가격은**1000원**(10% 할인)입니다", "가격은1000원(10% 할인)입니다"),
        ("半径**2に比例する。これは**重要**です。", "半径**2に比例する。これは重要です。"),
        ("半径**2に比例し、答えは**25**です。", "半径**2に比例し、答えは25です。"),
        ("**面積は長さ**2です**", "面積は長さ**2です"),
        ("価格は~~1000円~~から800円", "価格は1000円から800円"),
        ("赤は**1個**と**2個**、**重要**3点", "赤は1個と2個、重要3点"),
        ("**5**kg, *a*-b, (**7**), **bold**s", "5kg, a-b, (7), bolds"),
        ("see [1](https://a.b)[2](https://c.d) `3`4", "see 1 2 3 4"),
        ("```42\nx\n```", "42 x"),
        ("5%[1][2]\n\n[1]: https://a.b\n[2]: https://c.d", "5%[1][2]"),
        ("It is 5.[1](https://a.b) or 6%[2](https://c.d)", "It is 5. 1 or 6% 2"),
        ("*so (a+b)*(c+d) or a*(b)*", "so (a+b)*(c+d) or a*(b)"),
        ("100\n* 3\n- 4", "100 \u2022 * 3 \u2022 - 4"),
        ("*API*\ub97c", "API\ub97c"),
        ("**GPT-4**[1], ~~$10~~$8, **4**5 or **Step**1", "GPT-4[1], $10$8, 4 5 or Step1"),
        ("**2**3 + 4**(2) = 24.**, **a**", "2**3 + 4**(2) = 24., a"),
        ("1. a\n1. b", "1. a 2. b"),
        ("12\n+ 30", "12 \u2022 + 30"),
    ],
)
def test_markup_beside_numbers_still_works(source, seen):
    assert shown_everywhere(source)[0].split() == seen.split()


@pytest.mark.parametrize(
    "source",
    [
        "**\u914d\u9001\u6599\uff08\u7a0e\u8fbc\uff09**\u306f\u4e94\u767e\u5186\u3067\u3059\u3002",
        "\u3053\u308c\u306f**\u300c\u91cd\u8981\u300d**\u3067\u3059",
        "\u4fa1\u683c\u306f**500**\u5186",
        "**\u5408\u8a08\uff1a**500\u5186",
        "**\uc694\uae08(VAT)**\uc740",
        "\u0e23\u0e32\u0e04\u0e32**500**\u0e1a\u0e32\u0e17",
    ],
)
def test_bold_works_in_scripts_without_spaces(source):
    [outlet, *_], _ = outlets()
    [part] = parts_of(source, True, outlet)
    assert [span.text for span in part.spans if span.styles] == [source.split("**")[1]]
    assert "*" not in "".join(shown_everywhere(source))


DIGITS = [
    "0123456789",
    *("".join(chr(zero + n) for n in range(10)) for zero in (0x660, 0x966, 0xFF10)),
]
NUMBERS = st.sampled_from(DIGITS).flatmap(lambda digits: st.text(digits, min_size=1, max_size=3))
OPERANDS = st.builds(
    str.format, st.sampled_from(["{}", "{}", "({})", "-{}", "${}", "{}%"]), NUMBERS
)
OPERATORS = [*"*+-/^<>=~_|&\xd7", "*", "*", "**", "~~", " * ", " ** ", " - ", "<=", ">="]
SUMS = st.builds(
    lambda first, rest: first + "".join(map("".join, rest)),
    NUMBERS,
    st.lists(st.tuples(st.sampled_from(OPERATORS), OPERANDS), max_size=5),
).filter(lambda text: not re.search(r"[^\d]_|_[^\d]", text))
AROUND = [
    "{}",
    "{}",
    "so {}",
    "**a {} b**",
    "*a {} b*",
    "`{}`",
    "[{}](https://a.b)",
    "\u5408\u8a08{}\u5186",
]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.tuples(SUMS, st.sampled_from(AROUND), st.sampled_from([" ", "\n", "\n\n- a "]))))
def test_no_digit_or_operator_is_lost_or_joined_to_another_in_any_script(sums):
    source = "".join(around.format(text) + gap for text, around, gap in sums)
    for shown in shown_everywhere(source):
        assert re.findall(r"\d+", shown) == re.findall(r"\d+", source)
        assert [text for text, _, _ in sums if text not in shown] == []


def test_telegram_gets_an_email_address_as_text():
    _, [outlet, fields_of, _] = outlets()
    [part] = parts_of("[**Write**](mailto:a@b.test) <c@d.test>", True, outlet)
    fields = fields_of(part)
    assert fields["text"] == "Write (a@b.test) c@d.test" and not fields["entities"]

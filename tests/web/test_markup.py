"""A draft's Markdown is parsed as it grows, and gives what parsing all of it would."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chat_state.contrib.pages.markup import Settled, blocks_of, blocks_of_draft
from chat_state.runtime.replies.markdown import escape

PARTS = ["\n", "\n\n", "\n\n", "\r", " ", "    ", "\t", "a", "*b*", "- ", "1. ", "2", "> ", "# "]
PARTS += ["```", "---", "===", "a|b\n-|-\n", "|", "[a]", "[a]: http://a.test", "$$", "125."]


@settings(deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PARTS), max_size=25).map("".join))
def test_each_start_of_a_draft_gives_the_blocks_of_a_whole_text(source):
    settled = Settled()
    for end in range(len(source) + 1):
        blocks, settled = blocks_of_draft(source[:end], settled)
        assert blocks == blocks_of(source[:end], True)


def test_finished_blocks_settle_until_the_draft_is_replaced():
    _, settled = blocks_of_draft("One\n\n- two\n\nThree\n\nFo", Settled())
    assert settled.text == "One\n\n- two\n\nThree\n\n"
    assert blocks_of_draft("Other", settled) == (blocks_of("Other", True), Settled())


@pytest.mark.parametrize("source", ["42.", "125000. That is the price."])
def test_a_figure_at_the_start_of_a_line_is_no_lists_marker(source):
    assert blocks_of(source, True) == [["p", {}, source]]


@pytest.mark.parametrize(
    ("source", "numbers"),
    [("999. a\n1000. b", ["999", "1000"]), ("1.\n   First\n2.\n   Second", ["1", "2"])],
)
def test_a_list_may_go_on_past_999_or_have_its_numbers_on_their_own_lines(source, numbers):
    [[tag, _, *items]] = blocks_of(source, True)
    assert (tag, [item[1]["value"] for item in items]) == ("ol", numbers)


@pytest.mark.parametrize("label", ["a [ b", "[", "[ x ] y"])
def test_escaped_brackets_are_neither_a_link_nor_a_formula(label):
    [[_, _, link]] = blocks_of(f"[{escape(label)}](https://a.test)", True)
    assert "".join(link[2:]) == label


def test_a_bare_address_ends_at_chinese_punctuation():
    [[_, _, _, link, rest]] = blocks_of("请看https://a.test/帮助。然后付款", True)
    assert (link[2], rest) == ("https://a.test/帮助", "。然后付款")

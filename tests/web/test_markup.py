"""A draft's Markdown is parsed as it grows, and gives what parsing all of it would."""

from hypothesis import given, settings
from hypothesis import strategies as st

from chat_state.contrib.pages.markup import Settled, blocks_of, blocks_of_draft

PARTS = ["\n", "\n\n", "\n\n", "\r", " ", "    ", "\t", "a", "*b*", "- ", "1. ", "2", "> ", "# "]
PARTS += ["```", "---", "===", "a|b\n-|-\n", "|", "[a]", "[a]: http://a.test"]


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

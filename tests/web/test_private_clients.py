"""The real clients from npm, where tools are only named and reasoning is shown."""

import pytest

from chat_state.testing.helpers import wait_until
from tests.support.models import calls, says, thinks
from tests.web.test_clients import KINDS, Pause, Tab, node, start  # noqa: F401

THOUGHTS = ["Hm", "It was\n\nsent", "That is all"]
ASKED = "RefundI will ask.\n\nMay I go ahead with refund (order: 7)?"


def shows(tab, words, is_idle=True):
    """In AG-UI a thought is a message of its own."""

    def state():
        found = tab.do("state")
        said = "".join(each for each in found["messages"] if each not in THOUGHTS)
        return (said, found["is_idle"]) == (words, is_idle) and found

    found = wait_until(state)
    assert found["errors"] == []
    return found


@pytest.mark.backends("postgres")
def test_each_client_takes_reasoning_and_calls_with_no_arguments(start, node, model):  # noqa: F811
    site = f"{start['uvicorn']()}private/"
    for kind in KINDS:
        tab, pause = Tab(node, kind, site, kind), Pause("I will ask.", "will")
        pause.answer[:] = [thinks("It was", "sent"), *pause.answer, calls("refund", order=7)]
        model.script += [[thinks("Hm"), calls("look_up", order=1)], pause.answer]
        model.script.append([thinks("That is all"), says("Settled")])
        tab.ends_with([]), tab.do("send", "Refund")
        shows(tab, "RefundI will", is_idle=False), pause.end()
        shows(tab, ASKED), tab.do("decide", True)
        live = shows(tab, f"{ASKED}Settled")
        for found in (live, shows(Tab(node, kind, site, kind), f"{ASKED}Settled")):
            assert [name for name, _ in found["tools"]] == ["look_up", "refund"]
            assert "paid" not in str(found)
            assert "ai" in kind or [m for m in found["messages"] if m in THOUGHTS] == THOUGHTS

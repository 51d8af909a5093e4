"""The histories and open approvals that 0.2.0's agents stored go on working."""

import pytest

from tests.support.models import calls, lines, says
from tests.upgrade import agents_2
from tests.upgrade.agents_2 import approve, send
from tests.upgrade.format_2 import COMMIT


@pytest.mark.backends("postgres", "redis")
@pytest.mark.quick_for(("postgres", "pydantic_ai"), ("redis", "openai_agents"))
@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents"])
def test_a_history_and_an_open_approval(framework, model, start_release, upgrade):
    pytest.importorskip("agents"), pytest.importorskip("pydantic_ai")
    both = [calls("look_up", order=2), calls("refund", order=2)]
    model.script += [calls("look_up", order=1), says("Sent"), both, calls("refund", order=3)]
    model.script += [
        calls("refund", order=4),
        says("Both paid"),
        says("Bye"),
        calls("refund", order=5),
    ]
    assert start_release(COMMIT, agents_2, framework).wait(120) == 0
    bot = agents_2.bot_of(framework, store := upgrade())
    assert (approve(bot, "c"), store.get("c")) == ("handled", ["Both paid", None])
    send(bot, "c", "Thanks")
    assert lines(model.requests[-1]) == [
        *lines(model.requests[-2]),
        "assistant: Both paid",
        "user: Thanks",
    ]
    assert [line.partition(":")[0] for line in lines(model.requests[-2])] == [
        *["user", "call look_up", "result", "assistant", "user"],
        *["call look_up", "call refund", "result", "result", "call refund", "result"],
    ]
    old = store.get("d")[1]
    send(bot, "d", "No, 5")
    assert approve(bot, "d", old) == "expired"
    assert store.list_range("ran") == ["look_up 1", "look_up 2", "refund 2", "refund 3"]

"""An agent's usage is what the provider has billed, and a budget ends its requests."""

import asyncio
import threading
from decimal import Decimal

import agents
import pydantic_ai
import pytest

from chat_state import Budget, TranscriptsConfig
from chat_state.exceptions import StoreUnavailable
from chat_state.process.threads import helper_pool
from chat_state.testing import advance, capture_replies
from chat_state.testing.helpers import wait_until
from tests.agents.shop import chat_model
from tests.support.events import click, mention, texts
from tests.support.models import Slow, calls, says

pytestmark = pytest.mark.backends("postgres")


def test_it_is_what_was_billed_through_retries_an_approval_and_a_failure(shop, model):
    model.script += [calls("refund", order=1, note=""), 529, calls("look_up", order=1), 401]
    shop.failures, bot = 1, shop.deploy()
    bot.dispatch(mention()), advance(bot, 100)
    bot.dispatch(click(shop.posted[0].buttons["approve"])), advance(bot, 100)
    [row] = bot.usage(by=["model", "user"])
    assert (row.model, row.user_id, len(bot.failed())) == ("openai:gpt-4o", "web:U1", 1)
    assert (row.requests, row.input_tokens, row.output_tokens, row.estimated) == (2, 180, 20, 0)
    assert row.cost == Decimal("0.00065")


@pytest.mark.parametrize("ending", ["stop", "erasure"])
def test_a_request_that_is_cut_short_gets_an_estimate(shop, make_bot, model, ending):
    bot, has_ended = make_bot(transcripts=TranscriptsConfig()), threading.Event()

    @bot.on_message
    async def answer(thread, event):
        await thread.areply(shop.framework.stream(thread, shop.agent(), event))

    def end(words):
        if words == " end":
            bot.cancel("c") if ending == "stop" else bot.erase_user("web:U1")
            has_ended.set()
            return False
        return True

    model.script += [Slow(says("word " * 400 + "end and more"), between=end)]
    with capture_replies(bot):
        running = helper_pool.submit(lambda: bot.dispatch(mention("x " * 2000)))
        [row] = wait_until(lambda: has_ended.is_set() and bot.usage(by="user"))
        running.result()
    assert (row.requests, row.user_id) == (1, "web:U1" if ending == "stop" else None)
    assert row.estimated == 1 and 1000 <= row.input_tokens < 1200 and row.cost > 0


def test_a_spent_budget_ends_a_run_and_its_user_is_told(shop, model):
    model.script += [calls("look_up", order=1), calls("look_up", order=2), says("Other")]
    bot = shop.deploy(budgets=[Budget(per="user", tokens=150)])
    with capture_replies(bot) as replies:
        bot.dispatch(mention("a")), advance(bot, 1000), bot.dispatch(mention("b"))
        bot.dispatch(mention("c", actor="U2"))
    assert (len(model.requests), texts(shop.posted)) == (3, ["Other"])
    assert [(t.attempt, "OverBudget" in t.error) for t in bot.failed()] == [(1, True)] * 2
    assert ["limit for today" in text for text in texts(replies)] == [True, True]


def test_an_approved_call_waits_for_a_budget_through_each_retry(shop, model):
    model.script += [calls("refund", order=1, note=""), says("Paid")]
    bot = shop.deploy(budgets=[Budget(per="user", tokens=50)])
    bot.dispatch(mention()), bot.dispatch(click(shop.posted[0].buttons["approve"]))
    assert bot.retry_failed() == 1 and not shop.ran
    shop.deploy().retry_failed()
    assert (shop.ran, shop.posted[-1].text) == (["refund 1"], "Paid")


def test_a_model_is_not_told_that_a_call_of_a_failed_turn_is_about_to_run(shop, model):
    model.script += [calls("refund", order=1, note=""), says("A"), says("B")]
    bot = shop.deploy(budgets=[Budget(per="user", tokens=50)])
    bot.dispatch(mention()), bot.dispatch(click(shop.posted[0].buttons["approve"]))
    (bot := shop.deploy()).dispatch(mention("a"))
    bot.discard(bot.failed()[0].turn_id), bot.dispatch(mention("b"))
    assert "an error has held it up" in str(model.requests[1])
    assert "outcome is unknown" in str(model.requests[2]) and not shop.ran


def test_a_model_is_told_not_to_repeat_an_approved_call_that_a_retry_would_make(shop, model):
    async def refund(order: int, note: str):
        raise StoreUnavailable

    shop.tool(refund)
    model.script += [calls("refund", order=1, note=""), says("A"), says("B")]
    (bot := shop.deploy()).dispatch(mention())
    bot.dispatch(click(shop.posted[0].buttons["approve"])), advance(bot, 100_000)
    bot.dispatch(mention("a")), bot.discard(bot.failed()[0].turn_id), bot.dispatch(mention("b"))
    assert "do not make it again" in str(model.requests[1])
    assert "Find out before you make it again" in str(model.requests[2])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_turn_that_a_tool_dispatches_is_its_own_users(shop, model, is_async):
    def tell():
        return str(bot.dispatch(mention("inner", actor="U2", conversation="other")))

    async def atell():
        return str(await bot.adispatch(mention("inner", actor="U2", conversation="other")))

    shop.tool(tool := atell if is_async else tell)
    model.script += [calls(tool.__name__), calls("look_up", order=1), says("For U2"), says("Told")]
    (bot := shop.deploy()).dispatch(mention("outer"))
    assert texts(shop.posted) == ["For U2", "Told"]
    assert [reply.usage.requests for reply in shop.posted] == [2, 2]
    assert {row.user_id: row.requests for row in bot.usage(by="user")} == {"web:U1": 2, "web:U2": 2}
    assert "look_up" not in str(bot.export_user("web:U1"))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_plain_agent_in_a_turn_that_a_tool_dispatches_is_not_the_runs(
    shop, make_channel, model, is_async
):
    def tell():
        return str(other.dispatch(mention("inner", actor="U2")))

    async def atell():
        return str(await other.adispatch(mention("inner", actor="U2")))

    async def answer(thread, message):
        if shop.is_graph:
            await chat_model().ainvoke(message.text)
        elif shop.is_openai:
            await agents.Runner.run(agents.Agent("plain", model="gpt-4o"), message.text)
        else:
            await pydantic_ai.Agent("openai-responses:gpt-4o").run(message.text)

    shop.tool(tool := atell if is_async else tell)
    (other := make_channel("other", delivery="inline")).on_message(answer)
    model.script += [calls(tool.__name__), says("For U2"), says("Told")]
    (bot := shop.deploy()).dispatch(mention("outer"))
    assert (texts(shop.posted), bot.usage()[0].requests) == (["Told"], 2)


def with_inner_agent(shop, how):
    """Gives the shop a tool that runs another pydantic-ai agent."""
    inner = pydantic_ai.Agent("openai-responses:gpt-4o-mini")

    async def research(ctx: pydantic_ai.RunContext):
        if how == "streamed":
            async with inner.run_stream("Find out") as result:
                return await result.get_output()
        return (await inner.run("Find out", usage=ctx.usage if how == "shared" else None)).output

    def research_in_a_thread():
        return asyncio.run(inner.run("Find out")).output

    shop.tools["research"] = research_in_a_thread if how == "thread" else research
    return calls(shop.tools["research"].__name__)


only_pydantic_ai = pytest.mark.parametrize("shop", ["pydantic_ai"], indirect=True)


@only_pydantic_ai
@pytest.mark.parametrize("how", ["plain", "shared", "streamed", "thread"])
def test_an_agent_inside_a_tool_is_counted_once_under_its_own_model(shop, model, how):
    model.script += [with_inner_agent(shop, how), says("Found"), says("Ok")]
    shop.failures, bot = 1, shop.deploy()
    bot.dispatch(mention()), advance(bot, 100)
    rows = {row.model: (row.requests, row.input_tokens) for row in bot.usage(by="model")}
    assert rows == {"openai:gpt-4o": (2, 180), "openai:gpt-4o-mini": (1, 90)}
    assert texts(shop.posted) == ["Ok"]


@only_pydantic_ai
def test_an_agent_inside_a_tool_is_held_to_the_budget(shop, model):
    model.script += [with_inner_agent(shop, "plain"), says("Found")]
    bot = shop.deploy(budgets=[Budget(per="user", tokens=50)])
    with capture_replies(bot):
        bot.dispatch(mention()), advance(bot, 1000)
    assert len(model.requests) == 1
    assert [(turn.attempt, "OverBudget" in turn.error) for turn in bot.failed()] == [(1, True)]


@only_pydantic_ai
def test_an_agent_that_checks_the_answer_is_counted_and_one_after_the_run_is_not(shop, model):
    judge = pydantic_ai.Agent("openai-responses:gpt-4o-mini")

    async def passes(output):
        return (await judge.run(output)).output == "Fine"

    shop.guard(passes)
    model.script += [says("Ok"), says("Fine"), says("Fine")]
    (bot := shop.deploy()).dispatch(mention())
    assert asyncio.run(passes("Ok")) and texts(shop.posted) == ["Ok"]
    assert [row.requests for row in bot.usage(by="model")] == [1, 1]

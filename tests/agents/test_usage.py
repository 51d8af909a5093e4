"""An agent's usage is what the provider has billed, and a budget ends its requests."""

import threading
from decimal import Decimal

import pytest

from chat_state import Budget, TranscriptsConfig
from chat_state.process.threads import helper_pool
from chat_state.testing import advance, capture_replies
from chat_state.testing.helpers import wait_until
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

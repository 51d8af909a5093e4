"""``thread.once_stream``, alone and inside a reply's generator."""

from contextlib import suppress

import pytest

from chat_state import Budget, Retry
from chat_state.exceptions import LeaseLost
from chat_state.testing import advance, capture_replies
from tests.support.events import mention, texts

pytestmark = pytest.mark.backends("postgres", "memory")


@pytest.fixture
def bot(make_bot):
    bot = make_bot(retry=Retry(attempts=2), budgets=[Budget(per="user", tokens=100)])
    with capture_replies(bot) as bot.replies:
        yield bot


@pytest.mark.parametrize("is_async", [False, True])
def test_a_rerun_still_has_the_calls_that_a_replys_generator_collected(bot, is_async):
    asked, ran = [], []

    def model():
        asked.append(1)
        yield from ({"text": "Let me see"}, {"call": "look"})

    def handle(item, calls):
        calls += [item["call"]] if "call" in item else []
        return item.get("text", "")

    def answer(thread, message):
        calls = []
        thread.reply(handle(item, calls) for item in thread.once_stream("model", model))
        thread.record_usage("own", input_tokens=5)
        assert thread.attempt > 1
        ran.extend(calls)

    async def aanswer(thread, message):
        calls, items = [], thread.aonce_stream("model", model)
        await thread.areply(handle(item, calls) async for item in items)
        await thread.arecord_usage("own", input_tokens=5)
        assert thread.attempt > 1
        ran.extend(calls)

    bot.on_message(aanswer if is_async else answer)
    bot.dispatch(mention()), advance(bot, 100)
    assert (asked, ran, texts(bot.replies)) == ([1], ["look"], ["Let me see"])
    assert bot.usage()[0].requests == 1


def test_items_come_at_once_and_a_cut_stream_is_an_outage_that_is_asked_again(bot):
    seen = []

    @bot.on_message
    async def answer(thread, message):
        async def model():
            try:
                yield thread.attempt
                assert seen[-1] == thread.attempt
                if thread.attempt < 4:
                    raise ConnectionError
            finally:
                await thread.arecord_usage("own", output_tokens=1)

        async for item in thread.aonce_stream("model", model):
            seen.append(item)

    bot.dispatch(mention()), advance(bot, 1000)
    assert (seen, bot.failed(), bot.usage()[0].requests) == ([1, 2, 3, 4], [], 4)


@pytest.mark.parametrize(
    ("source", "error"), [("text", "an iterator"), ([object()], "no JSON"), (None, "OverBudget")]
)
def test_what_it_refuses(bot, source, error):
    bot.thread("c", user_id="web:U1").record_usage("own", input_tokens=100 * (source is None))
    bot.on_message(lambda thread, message: [*thread.once_stream("model", lambda: source)])
    bot.dispatch(mention())
    assert error in bot.failed()[0].error


def test_a_stop_closes_a_sync_stream_at_once_so_that_its_usage_is_counted(bot):
    kept = []

    @bot.on_message
    def answer(thread, message):
        def model():
            try:
                yield "One"
                bot.cancel("c")
                yield from ("Two", "Three")
            finally:
                thread.record_usage("own", input_tokens=5)

        kept.append(words := (word for word in thread.once_stream("model", model)))
        thread.reply(words)

    with suppress(LeaseLost):
        bot.dispatch(mention())
    assert kept and bot.usage()[0].input_tokens == 5

"""A retried turn whose state later turns have changed."""

import io

import pytest
from django.core.management import call_command

from chat_state import Retry
from chat_state.testing import advance
from tests.support.events import mention


@pytest.fixture
def bot(make_bot):
    """Three messages have failed in an outage of the model, which is now over."""
    bot = make_bot(retry=Retry(attempts=3))
    bot.is_up, bot.paid = False, []

    @bot.on_message
    def answer(thread, message):
        thread.update_state(lambda state: state | {"count": state["count"] + 1})
        thread.once("pay", lambda: bot.paid.append(message.text))
        thread.set_state(state := thread.state() | {message.text: "asked"})
        assert bot.is_up
        thread.set_state(state | {message.text: "answered"})

    bot.thread("c").set_state({"count": 0})
    for text in "abc":
        bot.dispatch(mention(text))
    advance(bot, 1000)
    bot.is_up = True
    return bot


def test_it_fails_at_once_and_names_the_way_out(bot):
    assert bot.retry_failed() == 3
    stuck = bot.failed()
    assert [(turn.event.text, turn.attempt) for turn in stuck] == [("a", 4), ("b", 4)]
    assert all("fresh=True" in turn.error and "serial" not in turn.error for turn in stuck)
    assert (advance(bot, 1000), bot.dispatch(mention("a"))) == (0, "duplicate")


@pytest.mark.parametrize("by", ["retry", "retry_failed", "retry_turns"])
def test_fresh_runs_on_the_present_state_and_repeats_no_step_or_update(bot, by):
    if by == "retry":
        assert all(bot.retry(turn.turn_id, fresh=True) for turn in bot.failed())
    elif by == "retry_failed":
        assert bot.retry_failed(fresh=True) == 3
    else:
        call_command("retry_turns", "--fresh", stdout=io.StringIO()), bot.resume()
    assert (bot.failed(), bot.paid) == ([], list("abc"))
    assert bot.thread("c").state() == {"count": 3} | dict.fromkeys("abc", "answered")


def test_a_fresh_attempt_that_fails_is_replayed_as_any_other(make_bot):
    bot = make_bot(retry=Retry(attempts=1))

    @bot.on_message
    def answer(thread, message):
        thread.set_state([*(thread.state() or []), "asked"])
        assert thread.attempt > 2

    bot.dispatch(mention())
    bot.thread("c").set_state(["later"])
    bot.retry_failed(fresh=True), bot.retry_failed()
    assert (bot.failed(), bot.thread("c").state()) == ([], ["later", "asked"])

import threading
from itertools import pairwise

import pytest

from chat_state import Outlet, Retry
from chat_state.exceptions import InvalidValue, PlatformUnavailable, RetryLater
from chat_state.runtime.engine import wait_queues
from chat_state.runtime.upkeep.status import read_status
from chat_state.testing import advance
from chat_state.testing.helpers import wait_until
from tests.support.events import mention


@pytest.fixture
def make_outage(request, store):
    """Each attempt raises ``bot.error(message)``, if that gives one."""

    def make(error=RetryLater, make="make_bot", **options):
        bot = request.getfixturevalue(make)(**options)
        bot.error, bot.tries, bot.answered = lambda message: error(), [], []

        @bot.on_message
        def answer(thread, message):
            bot.tries.append(message.text)
            if error := bot.error(message):
                raise error
            bot.answered.append(message.text)

        return bot

    return make


def send(bot, count):
    for number in range(count):
        bot.dispatch(mention(str(number), conversation=f"c{number}"))


@pytest.mark.parametrize("error", [RetryLater, PlatformUnavailable, lambda: RetryLater(45)])
@pytest.mark.backends("postgres", "redis", "memory")
def test_ten_minutes_fail_no_turn_and_change_no_order(make_outage, error):
    bot = make_outage(error)
    for text in "ab":
        bot.dispatch(mention(text))
    advance(bot, 600)
    assert (bot.failed(), set(bot.tries), 10 < len(bot.tries) < 25) == ([], {"a"}, True)
    bot.error = lambda message: None
    advance(bot, 60)
    assert bot.answered == ["a", "b"]


@pytest.mark.backends("memory")
def test_it_uses_none_of_the_attempts_that_other_errors_have(make_outage):
    bot = make_outage(retry=Retry(attempts=3))
    bot.error = lambda message: RetryLater() if len(bot.tries) <= 10 else ValueError()
    bot.dispatch(mention())
    advance(bot, 1000)
    assert [turn.attempt for turn in bot.failed()] == [13]


@pytest.mark.backends("sqlite", "redis")
def test_it_fails_once_out_of_patience_and_a_retry_has_all_of_it_again(make_outage):
    bot = make_outage(retry=Retry(patience=100))
    bot.dispatch(mention())
    for _ in range(2):
        advance(bot, 80)
        assert bot.failed() == []
        advance(bot, 25)
        assert bot.retry_failed() == 1


@pytest.mark.backends("memory")
def test_one_attempt_turns_it_off(make_outage):
    bot = make_outage(retry=Retry(attempts=1))
    bot.dispatch(mention())
    assert (len(bot.failed()), bot.tries) == (1, ["hi"])


@pytest.mark.backends("memory")
def test_a_pause_of_nothing_does_not_spin(make_outage):
    bot = make_outage(lambda: RetryLater(0))
    bot.dispatch(mention())
    assert len(bot.tries) == 11


def test_a_crowd_costs_no_more_than_a_few_and_drains_in_order(make_outage, monkeypatch):
    monkeypatch.setattr(wait_queues, "_MOST_TRYING", 2)
    monkeypatch.setattr("chat_state.runtime.engine.recovery.in_isolated_test", lambda: True)
    bot = make_outage(retry=Retry(delay=30, max_delay=30))
    # Those in the line name no pause. If theirs ended during the drain, the clock would order them.
    bot.error = lambda message: RetryLater(None if int(message.text) < 2 else 0)
    send(bot, 20)
    assert len(bot.setup.turns.due([bot.scope], within=600)) == 2
    [status] = read_status().channels
    assert (status.waiting_for_outage, status.stalled_conversations) == ({"web:U1": 20}, 0)
    bot.error = lambda message: None
    advance(bot, 100)
    assert sorted(bot.answered, key=int) == [str(number) for number in range(20)]
    # The first few have had their own pauses, and each look calls one by chance.
    later = [int(text) for text in bot.answered[8:]]
    assert sum(a > b for a, b in pairwise(later)) <= 4


@pytest.mark.backends("postgres", "redis")
def test_those_of_another_outage_hold_nobody_up(make_outage, monkeypatch):
    monkeypatch.setattr(wait_queues, "_MOST_TRYING", 2)
    bot = make_outage(make="make_channel", delivery="background", retry=Retry(delay=0.1))
    bot.error = lambda message: RetryLater(600 if int(message.text) < 5 else None)
    send(bot, 15)
    wait_until(lambda: read_status().channels[0].waiting_for_outage == {"web:U1": 15})
    bot.error = lambda message: None
    wait_until(lambda: len(bot.answered) == 10)
    assert min(map(int, bot.answered)) == 5


@pytest.mark.backends("postgres", "redis")
def test_a_throttle_made_of_locks_fails_no_turn(make_channel):
    bot, done = make_channel(delivery="background"), []

    @bot.on_message
    def answer(thread, message):
        if not bot.store.acquire_lock("model", owner=thread.turn_id, ttl=30):
            raise RetryLater(0.05)
        threading.Event().wait(0.02)
        done.append(bot.store.release_lock("model", owner=thread.turn_id))

    send(bot, 40)
    wait_until(lambda: len(done) == 40)
    assert bot.failed() == []


@pytest.mark.backends("postgres", "redis", "memory")
def test_a_stop_and_an_erasure_leave_nothing_in_the_line(make_outage):
    bot = make_outage()
    send(bot, 2)
    assert (bot.cancel("c0"), bot.erase_user("web:U1")["turns"]) == (1, 1)
    assert bot.scope.outage_queue() not in bot.setup.turns.wait_queues()


@pytest.mark.backends("postgres", "redis", "sqlite")
def test_each_service_has_its_own_line(make_outage, monkeypatch):
    monkeypatch.setattr(wait_queues, "_MOST_TRYING", 2)
    bot = make_outage(retry=Retry(delay=30, max_delay=30))
    bot.error = lambda message: RetryLater(service="a")
    send(bot, 30)
    bot.error = lambda message: RetryLater(1, service="b") if message.text == "b" else None
    for number in range(6):
        bot.dispatch(mention("b", conversation=f"b{number}"))
    bot.error = lambda message: None if message.text == "b" else RetryLater(service="a")
    bot.tries.clear()
    advance(bot, 2)
    assert (bot.answered, bot.tries) == (["b"] * 6, ["b"] * 6)


@pytest.mark.backends("memory")
def test_a_turn_that_gets_past_one_service_calls_its_line(make_outage, monkeypatch):
    monkeypatch.setattr(wait_queues, "_MOST_TRYING", 2)
    bot = make_outage(retry=Retry(delay=1))
    bot.error = lambda message: RetryLater(service="model")
    send(bot, 20)
    bot.error = lambda message: RetryLater(600, service="slack")
    advance(bot, 2)
    assert len(bot.setup.turns.in_wait_queue(bot.scope.outage_queue("slack"), 99)) == 20


@pytest.mark.parametrize("service", [7, "x" * 201])
def test_a_service_is_a_short_name(service):
    with pytest.raises(InvalidValue, match="service must be a name"):
        RetryLater(service=service)


@pytest.mark.backends("memory")
def test_a_reply_names_its_platform(make_bot):
    class FaxOutlet(Outlet):
        def post(self, part):
            raise PlatformUnavailable("No paper")

    bot = make_bot()
    bot.add_outlet("c", FaxOutlet)
    bot.on_message(lambda thread, message: thread.reply("Hello"))
    bot.dispatch(mention())
    assert [
        turn.service for turn in bot.setup.turns.in_wait_queue(bot.scope.outage_queue("fax"), 9)
    ] == ["fax"]

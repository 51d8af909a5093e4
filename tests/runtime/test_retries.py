import asyncio
import random
from collections import Counter
from contextlib import suppress
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured

from chat_state import Retry, signals
from chat_state.exceptions import InvalidValue, LeaseLost, RetryLater, StoreUnavailable
from chat_state.runtime import retry as retries
from chat_state.runtime.engine import transitions
from chat_state.runtime.upkeep import operations
from chat_state.stores.records import Scope, Turn
from chat_state.testing.helpers import outlast, wait_until
from tests.support.events import click, follow_up, mention

MEMORY = pytest.mark.backends("memory")


@pytest.fixture
def ran():
    return []


@pytest.fixture
def broken():
    """The error that the turn of each text raises."""
    return {}


@pytest.fixture
def make_bot(make_channel, ran, broken):
    def make(*, apologises=False, **options):
        channel = make_channel(**{"concurrency": "serial"} | options)

        @channel.on_message
        def answer(thread, message):
            for later in (message.data or ()) if thread.attempt == 1 else ():
                assert (
                    channel.dispatch(follow_up(later) if later[0] == "f" else mention(later))
                    == "queued"
                )
            ran.append(message.text)
            if error := broken.get(message.text):
                raise error
            thread.subscribe()

        if apologises:

            @channel.on_failure
            def apologise(thread, failure):
                ran.append(f"sorry about {failure.event.text}")
                channel.told = (thread.user_id, failure)
                if error := broken.get("sorry"):
                    raise error

        return channel

    return make


def send(bot, *texts, **fields):
    for text in texts:
        with suppress(ValueError):
            bot.dispatch(mention(text, **fields))


def pause_after(retry, error, failures):
    turn = Turn(Scope("", "").conversation("c"), "id", "running", failures=failures - 1)
    pause = retries.pause_after(retry, error, turn)
    return pause and pause.usual


def test_the_pause_doubles_give_or_take_a_quarter_up_to_its_limit():
    for failures, middle in [(1, 2), (2, 4), (4, 16), (9, 60), (5000, 60)]:
        pauses = [pause_after(Retry(attempts=10**4), OSError(), failures) for _ in range(200)]
        assert 0.75 * middle <= min(pauses) < 0.9 * middle < max(pauses) <= min(60, 1.25 * middle)
    assert (
        pause_after(Retry(), OSError(), 5) is pause_after(Retry(attempts=1), OSError(), 1) is None
    )


@pytest.mark.parametrize(
    ("on", "error", "expected"),
    [
        (OSError, TimeoutError(), 0),
        ((OSError, KeyError), ValueError(), None),
        (lambda error: error.errno == 529, OSError(529, "overloaded"), 0),
        (lambda error: error.errno == 529, KeyError(), None),
        (Exception, InvalidValue(), None),
        (KeyError, RetryLater(timedelta(hours=1)), 3600),
        (KeyError, RetryLater("30"), 30),
    ],
)
def test_which_errors_are_retried(on, error, expected):
    assert pause_after(Retry(delay=0, on=on), error, 1) == expected


@pytest.mark.parametrize(
    "option", [{"attempts": 0}, {"delay": -1}, {"max_delay": "1m"}, {"on": int}]
)
def test_a_wrong_option_is_named(option):
    with pytest.raises(ImproperlyConfigured, match=next(iter(option))):
        Retry(**option)


def test_a_turn_that_waits_for_its_retry_holds_no_worker_and_keeps_its_place(make_bot, ran, broken):
    bot, broken["a"] = make_bot(retry=Retry()), RetryLater(1)
    assert [bot.dispatch(mention(text)) for text in "aba"] == ["queued", "queued", "duplicate"]
    assert (bot.resume(), bot.failed(), ran) == (0, [], ["a"])
    broken.clear()
    wait_until(bot.resume)
    assert ran == [*"aab"]


def test_a_parallel_turn_does_not_wait_for_anothers_retry(make_bot, broken):
    bot, broken["a"] = make_bot(concurrency="parallel", retry=Retry()), RetryLater(600)
    assert [bot.dispatch(mention(text)) for text in "ab"] == ["queued", "handled"]
    bot.resume()
    assert bot.store.storage.turns.due([bot.scope]) == []


def test_the_user_is_told_once_and_before_the_next_answer(make_bot, ran, broken):
    bot, broken["a"] = make_bot(apologises=True, retry=Retry(attempts=2, delay=0)), ValueError("no")
    with pytest.raises(ValueError):
        bot.dispatch(mention("a", data=["b"]))
    assert ran == ["a", "a", "sorry about a", "b"]
    user_id, failure = bot.told
    [listed] = bot.failed()
    assert (user_id, failure.event.text, failure.attempt) == ("web:U1", "a", 2)
    assert (failure.turn_id, failure.error) == (listed.turn_id, listed.error)
    send(bot, *"aaaaa")
    assert (ran[4:], bot.dispatch(mention("a"))) == (["a"] * 3, "duplicate")


@MEMORY
def test_a_timeout_and_a_failed_click_are_reported_too(make_channel, store):
    channel, told = make_channel(turn_timeout=0.05), []
    channel.on_message(lambda thread, message: outlast(store, 0.1))
    channel.on_failure(lambda thread, failure: told.append(failure))
    with pytest.raises(LeaseLost, match="turn_timeout"):
        channel.dispatch(mention())
    with pytest.raises(Exception, match="no on_action"):
        channel.dispatch(event := click(channel.thread("c").callback("go", 1, allowed="anyone")))
    assert told == channel.failed()
    assert [failure.event for failure in told] == [mention(), event]


def test_a_failed_apology_calls_nothing_and_is_dropped_by_a_retry(make_bot, ran, broken):
    bot = make_bot(apologises=True)
    broken.update(a=ValueError(), sorry=ValueError())
    send(bot, "a")
    assert (ran, len(bot.failed())) == (["a", "sorry about a"], 2)
    broken.clear()
    assert (bot.retry_failed(), ran[2:], bot.failed()) == (1, ["a"], [])


def test_retry_failed_keeps_each_conversations_order_of_arrival(make_bot, ran, broken):
    bot = make_bot()
    broken.update(dict.fromkeys("abcdexyz", ValueError()))
    send(bot, *"abcde", *"ca")
    send(bot, *"xyz", conversation="other")
    assert bot.retry_failed("c") == 5
    broken.clear()
    ran.clear()
    assert (asyncio.run(bot.aretry_failed()), bot.retry_failed(), bot.failed()) == (8, 0, [])
    assert [text for text in ran if text < "x"] == [*"abcde"]
    assert [text for text in ran if text >= "x"] == [*"xyz"]


@pytest.mark.parametrize("mode", ["serial", "parallel"])
@pytest.mark.parametrize("rerun_by", ["redelivery", "operator", "its own retry"])
def test_a_follow_up_waits_for_a_mention_that_can_run_again(make_bot, ran, broken, mode, rerun_by):
    bot = make_bot(
        concurrency=mode, retry=Retry(delay=0.2) if rerun_by == "its own retry" else None
    )
    broken["m"] = ValueError()
    send(bot, "m", data=["f1", "f2"])
    assert (ran, bot.dispatch(follow_up("f1"))) == (["m"], "duplicate")
    broken.clear()
    if rerun_by == "its own retry":
        wait_until(lambda: bot.resume() >= 0 and "f2" in ran)
    else:
        send(bot, "m") if rerun_by == "redelivery" else bot.retry_failed()
    assert ran[-3:] == ["m", "f1", "f2"]


def test_it_blocks_nobody_meanwhile_and_a_signal_tells_if_it_is_finally_ignored(
    make_bot, ran, broken
):
    bot, ignored = make_bot(), []
    signals.event_ignored.connect(receiver := lambda event, **_: ignored.append(event), sender=bot)
    broken.update(m=ValueError(), other=ValueError())
    send(bot, "m", data=["f1"])
    send(bot, "other")
    assert (ran, ignored) == (["m", "other"], [])
    assert bot.discard(bot.failed()[0].turn_id)
    assert (ran, ignored) == (["m", "other"], [follow_up("f1")])
    signals.event_ignored.disconnect(receiver)


@MEMORY
def test_another_stores_outage_is_the_handlers_error(make_bot, broken, caplog):
    bot, broken["a"] = make_bot(), StoreUnavailable("theirs")
    with pytest.raises(StoreUnavailable):
        bot.dispatch(mention("a"))
    assert "StoreUnavailable: theirs" in bot.failed()[0].error
    assert "failed with StoreUnavailable" in caplog.text


@MEMORY
def test_interruptions_are_no_deaths_but_do_not_go_on_for_ever(make_bot, ran, broken):
    bot, broken["a"] = make_bot(), SystemExit()
    while not bot.failed():
        with suppress(SystemExit):
            bot.dispatch(mention("a"))
    assert (len(ran), "SystemExit" in bot.failed()[0].error) == (20, True)


@pytest.mark.parametrize("count", [30, pytest.param(200, marks=pytest.mark.volume)])
@pytest.mark.backends("postgres")
def test_a_model_that_fails_30_percent_of_its_calls(make_channel, count):
    channel = make_channel(concurrency="serial", retry=Retry(attempts=3, delay=0.02))
    posted = {f"c{number}": [] for number in range(count)}

    @channel.on_message
    def answer(thread, message):
        if random.Random(f"{message.conversation} {message.id} {thread.attempt}").random() < 0.3:
            raise ConnectionError("529")
        thread.once("reply", lambda: posted[thread.conversation].append((message.text, "answer")))

    @channel.on_failure
    def apologise(thread, failure):
        posted[thread.conversation].append((failure.event.text, "sorry"))

    for text in "abc":
        for conversation in posted:
            with suppress(ConnectionError):
                channel.dispatch(mention(text, conversation=conversation))
    wait_until(lambda: channel.resume() >= 0 and sum(map(len, posted.values())) >= 3 * count, 120)
    assert {"".join(text for text, _ in own) for own in posted.values()} == {"abc"}
    kinds = Counter(kind for own in posted.values() for _, kind in own)
    assert kinds["sorry"] == len(channel.failed()) > 0


@pytest.mark.backends("memory", "sqlite")
def test_errors_are_not_counted_as_interruptions(make_channel):
    bot = make_channel(retry=Retry(attempts=100, delay=0))

    @bot.on_message
    def answer(thread, message):
        if thread.attempt <= 25:
            raise SystemExit if thread.attempt in (20, 25) else OSError
        thread.set_state(thread.attempt)

    for _ in range(3):
        with suppress(SystemExit):
            bot.dispatch(mention())
    assert (bot.failed(), bot.thread("c").state()) == ([], 26)


class Errors(Exception):
    def __len__(self):
        return 0


@pytest.mark.backends("memory")
@pytest.mark.parametrize("error", [Errors, TimeoutError])
@pytest.mark.parametrize("where", ["sync", "async", "a step"])
@pytest.mark.parametrize("entry", ["dispatch", "adispatch"])
def test_any_exception_reaches_the_caller_as_it_was_raised(make_channel, entry, where, error):
    channel, raised = make_channel(), error()

    def fail(*arguments):
        raise raised

    async def fail_on_the_loop(thread, message):
        await thread.aonce("step", fail) if where == "a step" else fail()

    channel.on_message(fail if where == "sync" else fail_on_the_loop)
    with pytest.raises(error) as caught:
        outcome = getattr(channel, entry)(mention())
        asyncio.run(outcome)
    assert (caught.value is raised, len(channel.failed())) == (True, 1)


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize(
    ("error", "retry"),
    [
        (RetryLater(), Retry(delay=0)),
        (ConnectionError(), Retry(delay=0)),
        (ValueError(), None),
        (StoreUnavailable("Another store"), Retry(delay=0)),
    ],
    ids=["outage", "retried", "final", "another store's"],
)
def test_an_attempt_without_its_lease_raises_lease_lost_and_not_its_own_error(
    make_channel, store, error, retry, writes
):
    bot, turns = make_channel(retry=retry), store.storage.turns

    @bot.on_message
    def answer(thread, message):
        if thread.attempt == 1:
            [turn] = turns.find([thread.turn_id])
            # As in another process, which cannot tell the holder.
            operations.change_turn(turns, turn.conversation, turn.id, transitions.release)
            if writes:
                with suppress(LeaseLost):
                    thread.set_state("stale")
            raise error
        thread.set_state("answered")

    with pytest.raises(LeaseLost) as raised:
        bot.dispatch(event := mention())
    assert raised.value.__cause__ is error
    bot.resume()
    wait_until(lambda: bot.thread(event.conversation).state() == "answered")

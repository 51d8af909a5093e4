import asyncio
import logging
import tracemalloc

import pytest

from chat_state import Message, Outcome, signals
from chat_state.exceptions import InvalidValue
from chat_state.stores.codec import MAX_BYTES
from chat_state.testing.helpers import outlast
from tests.support.events import follow_up, mention


@pytest.fixture
def heard():
    return []


@pytest.fixture
def bot(make_channel, heard):
    channel = make_channel(dedup_ttl=600)
    channel.on_message(lambda thread, message: heard.append(message))
    return channel


def test_an_event_is_handled_once(bot, heard):
    assert bot.dispatch(mention()) is Outcome.HANDLED
    assert bot.dispatch(mention()) == "duplicate"
    assert heard == [mention()]


def test_an_event_is_its_channel_platform_conversation_and_id(bot, make_channel):
    other = make_channel("other")
    other.on_message(lambda thread, message: None)
    events = [mention(), mention(platform="slack"), mention(conversation="C"), mention(id="Hi")]
    assert {bot.dispatch(event) for event in events} | {other.dispatch(mention())} == {"handled"}


def test_the_longer_dedup_window_holds(make_channel, store):
    channel = make_channel(dedup_ttl=0.05)
    channel.on_message(lambda thread, message: None)
    events = [mention("brief"), mention("long", dedup_ttl=600)]
    for event in events:
        channel.dispatch(event)
    outlast(store)
    assert [channel.dispatch(event) for event in events] == ["handled", "duplicate"]


def test_a_follow_up_needs_a_subscription_and_keeps_its_id_till_then(bot, make_channel):
    make_channel("other").thread("c").subscribe()
    bot.store.subscribe("c")
    assert bot.dispatch(follow_up("a")) == "ignored"
    bot.thread("c").subscribe()
    assert bot.dispatch(follow_up("a")) == "handled"
    bot.thread("c").unsubscribe()
    assert [bot.dispatch(follow_up(text)) for text in "ab"] == ["duplicate", "ignored"]


def test_on_mention_takes_mentions_even_when_subscribed(bot, heard):
    bot.on_mention(lambda thread, message: thread.subscribe())
    for event in (mention("a"), mention("b"), follow_up("c")):
        assert bot.dispatch(event) == "handled"
    assert heard == [follow_up("c")]


def test_a_message_with_no_handler_is_ignored(make_channel):
    assert make_channel().dispatch(mention()) == "ignored"


def test_any_text_and_data_reach_the_handler(bot, heard):
    odd = "\0\ud800\ufdd0\U0001f600 %s"
    events = [
        mention(odd, conversation=odd * 100, actor=odd, data={"b": [1e100, None], "a": odd}),
        mention("x" * (MAX_BYTES - 2), id="largest"),
    ]
    assert [bot.dispatch(event) for event in events] == ["handled"] * 2
    assert heard == events


def test_a_refused_event_uses_nothing_up(bot):
    for bad in (mention(data={1: 2}), mention("x" * MAX_BYTES, id="hi", data="x" * 2**20), "hi"):
        with pytest.raises(InvalidValue):
            bot.dispatch(bad)
    assert bot.dispatch(mention()) == "handled"


def test_numbers_as_ids_mean_their_text():
    assert Message(id=1, conversation=-2, actor=3) == Message(id="1", conversation="-2", actor="3")


@pytest.mark.parametrize(
    "bad", [{"id": ""}, {"conversation": None}, {"text": None}, {"platform": ""}]
)
def test_a_bad_field_is_named(bad):
    with pytest.raises(InvalidValue, match=next(iter(bad))):
        Message(**{"id": "1", "conversation": "c"} | bad)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("entry", ["dispatch", "adispatch"])
def test_either_kind_of_handler_runs_under_either_entry_point(make_channel, is_async, entry):
    async def identify(event):
        return 7

    async def answer(thread, message):
        await thread.aset_state(thread.user_id)

    channel = make_channel(identify_user=identify if is_async else lambda event: 7)
    channel.on_message(answer if is_async else lambda thread, _: thread.set_state(thread.user_id))
    outcome = getattr(channel, entry)(mention())
    assert (asyncio.run(outcome) if entry == "adispatch" else outcome) == "handled"
    assert channel.thread("c").state() == "7"


def test_identify_user_is_not_asked_about_events_that_are_not_stored(make_channel, heard):
    channel = make_channel(identify_user=heard.append)
    channel.on_message(lambda thread, message: None)
    for event in (follow_up("a"), mention("b"), mention("b")):
        channel.dispatch(event)
    assert heard == [mention("b")]


@pytest.mark.backends("memory")
def test_signals_and_logs_tell_of_turns_but_not_of_their_text(make_channel, heard, caplog):
    channel = make_channel(concurrency="drop")
    names = ["turn_started", "turn_finished", "turn_failed", "event_duplicate", "event_dropped"]
    by_signal = {getattr(signals, name): name for name in names}

    def receiver(signal, conversation, turn_id, **kwargs):
        heard.append(by_signal[signal])

    for signal in by_signal:
        signal.connect(receiver, sender=channel)

    @channel.on_message
    def answer(thread, message):
        if message.id == "bad":
            raise KeyError(message.text)
        channel.dispatch(mention("other"))

    secret = "my " + "password"
    with caplog.at_level(logging.DEBUG, "chat_state"):
        channel.dispatch(mention(secret))
        channel.dispatch(mention(secret))
        with pytest.raises(KeyError):
            channel.dispatch(mention(secret, id="bad"))
    started, finished, failed, duplicate, dropped = names
    assert heard == [started, dropped, finished, duplicate, started, failed]
    assert "KeyError" in caplog.text
    assert secret not in caplog.text


@pytest.mark.backends("memory")
@pytest.mark.parametrize("size", [MAX_BYTES - 1, 12 * MAX_BYTES])
def test_a_text_that_is_too_long_is_refused_before_it_is_copied(bot, size):
    event = mention("x" * size + "\xe9", id="long")
    tracemalloc.start()
    try:
        with pytest.raises(InvalidValue, match="8 MiB"):
            bot.dispatch(event)
        assert tracemalloc.get_traced_memory()[1] < 5 * MAX_BYTES
    finally:
        tracemalloc.stop()

import asyncio
import time

import pytest

from chat_state.exceptions import InvalidValue, LeaseLost, QueueFull
from chat_state.runtime.engine.admission import Admission
from tests.support.backends import DATABASES, SHARED
from tests.support.events import click, follow_up, mention


@pytest.fixture
def ran():
    return []


@pytest.fixture
def make_bot(make_channel, gate, ran):
    """The turn of a message that starts with "slow" waits at the gate."""

    def make(**options):
        channel = make_channel(**options)

        @channel.on_message
        def answer(thread, message):
            if message.text.startswith("slow"):
                gate.wait()
            if "subscribe" in message.text:
                thread.subscribe()
            thread.set_state(message.text)
            ran.append(message.text)

        channel.on_action("go")(lambda thread, action: ran.append("click"))
        return channel

    return make


def test_parallel_runs_at_once(make_bot, gate, ran):
    bot = make_bot()
    with gate.holding(bot, mention("slow")):
        assert [bot.dispatch(mention(text)) for text in ("b", "slow")] == ["handled", "duplicate"]
    assert ran == ["b", "slow"]


def test_serial_queues_and_the_holder_drains(make_bot, gate, ran):
    bot = make_bot(concurrency="serial")
    with gate.holding(bot, mention("slow")) as first:
        assert [bot.dispatch(mention(text)) for text in "bcb"] == ["queued", "queued", "duplicate"]
        assert bot.dispatch(mention("apart", conversation="other")) == "handled"
    assert (first.result(), ran) == ("handled", ["apart", "slow", "b", "c"])


def test_drop_drops_messages_but_keeps_their_ids_and_queues_clicks(make_bot, gate, ran):
    bot = make_bot(concurrency="drop")
    token = bot.thread("c").callback("go", None, allowed="anyone")
    with gate.holding(bot, mention("slow")):
        outcomes = [bot.dispatch(event) for event in (mention("b"), follow_up("c"), click(token))]
        assert outcomes == ["dropped", "dropped", "queued"]
    assert bot.dispatch(mention("b")) == "handled"
    assert ran == ["slow", "click", "b"]


@pytest.mark.parametrize("mode", ["parallel", "serial"])
@pytest.mark.parametrize("first", ["slow subscribe", "slow"])
def test_an_early_follow_up_is_judged_after_the_turn_before_it(make_bot, gate, ran, mode, first):
    bot = make_bot(concurrency=mode)
    with gate.holding(bot, mention(first)):
        assert [bot.dispatch(follow_up(text)) for text in "bc"] == ["queued"] * 2
    assert ran == ([first, "b", "c"] if "subscribe" in first else [first])
    assert bot.dispatch(mention("b")) == ("duplicate" if "subscribe" in first else "handled")


def test_max_pending_is_a_bound_on_waiting_turns(make_bot, gate, ran):
    bot = make_bot(concurrency="serial", max_pending=2)
    with gate.holding(bot, mention("slow")):
        assert [bot.dispatch(mention(text)) for text in "aba"] == ["queued", "queued", "duplicate"]
        with pytest.raises(QueueFull, match="max_pending"):
            bot.dispatch(mention("c"))
    assert bot.dispatch(mention("c")) == "handled"
    assert ran == ["slow", *"abc"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_callable_drops_or_forces(make_bot, gate, ran, is_async):
    asked = []

    def decide(conversation, message):
        asked.append((conversation, message.text))
        return message.text

    async def adecide(conversation, message):
        return decide(conversation, message)

    bot = make_bot(on_lock_conflict=adecide if is_async else decide)
    with gate.holding(bot, mention("slow")) as first:
        with pytest.raises(InvalidValue, match="on_lock_conflict"):
            bot.dispatch(mention("neither"))
        assert [bot.dispatch(mention(text)) for text in ("drop", "force")] == ["dropped", "handled"]
    assert isinstance(first.exception(), LeaseLost)
    assert asked == [("c", "neither"), ("c", "drop"), ("c", "force")]
    assert (bot.resume(), bot.failed(), bot.dispatch(mention("slow"))) == (0, [], "duplicate")
    assert (ran, bot.thread("c").state()) == (["force"], "force")


def test_force_never_ends_a_clicks_turn(make_bot, gate, ran):
    bot = make_bot(on_lock_conflict=lambda conversation, message: "force")
    bot.on_action("pay")(
        lambda thread, action: (gate.wait(), thread.set_state(1), ran.append("paid"))
    )
    with gate.holding(bot, click(bot.thread("c").callback("pay", None, allowed="anyone"))):
        assert bot.dispatch(mention("b")) == "queued"
    assert ran == ["paid", "b"]


def test_a_message_recorded_just_as_the_holder_leaves_still_runs(make_bot, ran, monkeypatch):
    bot = make_bot(concurrency="serial")
    turns = bot.store.storage.turns
    commit, outcomes = turns.commit, []

    def commit_after_a_late_arrival(snapshot, change):
        if change.removed and not outcomes:
            outcomes.append(bot.dispatch(mention("late")))
        return commit(snapshot, change)

    monkeypatch.setattr(turns, "commit", commit_after_a_late_arrival)
    bot.dispatch(mention("first"))
    assert (outcomes, ran) == (["queued"], ["first", "late"])


def test_a_stalled_twin_cannot_record_a_finished_event_again(make_bot, ran, monkeypatch):
    bot = make_bot()
    turns = bot.store.storage.turns
    method = "open" if hasattr(turns, "open") else "commit"
    commit = getattr(turns, method)

    def commit_after_the_twin_and_a_sweep(*arguments, **options):
        monkeypatch.undo()
        bot.dispatch(mention())
        bot.store.cleanup_expired()
        return commit(*arguments, **options)

    monkeypatch.setattr(turns, method, commit_after_the_twin_and_a_sweep)
    assert (bot.dispatch(mention()), ran) == ("duplicate", ["hi"])


@pytest.mark.backends(*DATABASES)
def test_after_one_lost_race_rivals_queue_for_the_head(make_channel, children):
    channel = make_channel(concurrency="serial")
    channel.on_message(lambda thread, message: None)
    channel.dispatch(mention("makes the head"))
    turns = channel.store.storage.turns
    load, loads = turns.load, []

    def record(number, barrier):
        turns.load = lambda *arguments, **how: loads.append(1) or load(*arguments, **how)
        barrier.wait()
        most = 0
        for item in range(15):
            loads.clear()
            Admission(channel.setup, mention(f"{number}:{item}")).admit()
            most = max(most, len(loads))
        return most

    assert max(children.race(6, record)) == 2


def test_many_async_turns_wait_on_the_loop_and_not_in_threads(make_channel):
    channel = make_channel()

    async def main():
        everyone = asyncio.Barrier(60)

        @channel.on_message
        async def answer(thread, message):
            await everyone.wait()
            await thread.aupdate_state(lambda count: (count or 0) + 1)

        events = [mention(str(n), conversation=f"c{n % 6}") for n in range(60)]
        return await asyncio.gather(*map(channel.adispatch, events))

    assert set(asyncio.run(main())) == {"handled"}
    assert [channel.thread(f"c{n}").state() for n in range(6)] == [10] * 6


@pytest.mark.backends(*SHARED)
def test_serial_holds_across_processes(make_channel, children, tape):
    channel = make_channel(concurrency="serial")

    @channel.on_message
    def answer(thread, message):
        tape.add("start", message.text)
        time.sleep(0.003)  # Work, so that events arrive both during turns and between them.
        thread.set_state([*(thread.state() or []), message.text])
        tape.add("end", message.text)

    sent = [str(number) for number in range(40)]

    def send(number, barrier):
        """Two processes send each event, and each sends its own in order."""
        barrier.wait()
        for text in sent[number % 2 :: 2]:
            tape.add("sending", text)
            if channel.dispatch(mention(text)) == "queued":
                tape.add("queued", text)
            time.sleep(0.002 * number)

    children.race(4, send)
    order = channel.thread("c").state()
    assert sorted(order) == sorted(sent)
    assert [entry for entry in tape.read() if entry[0] in ("start", "end")] == [
        [kind, text] for text in order for kind in ("start", "end")
    ]
    for stream in (sent[0::2], sent[1::2]):
        assert [text for text in order if text in stream] == stream
    history = tape.read()
    for [early] in tape.read("queued"):
        sent_before = {text for _, text in history[: history.index(["queued", early])]}
        assert set(order[: order.index(early)]) <= sent_before

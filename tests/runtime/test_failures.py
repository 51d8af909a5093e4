import asyncio
import threading
from dataclasses import replace

import pytest

from chat_state import TranscriptsConfig
from chat_state.exceptions import LeaseLost, StoreUnavailable
from chat_state.testing.helpers import outlast, wait_until
from tests.support.events import mention, texts


@pytest.fixture
def runs():
    return []


@pytest.fixture
def make_bot(make_channel, runs, gate):
    """The first attempt at a message that says "bad" raises."""

    def make(**options):
        channel = make_channel(concurrency="serial", **options)

        @channel.on_message
        def answer(thread, message):
            runs.append((message.text, thread.attempt))
            if "slow" in message.text:
                gate.wait()
            if "bad" in message.text and thread.attempt == 1:
                raise ValueError(f"no \0\ud800 {message.text}")

        return channel

    return make


def fail(bot, text="bad"):
    with pytest.raises(ValueError, match=text):
        bot.dispatch(mention(text))
    return bot.failed()[-1]


def test_a_failed_turn_is_kept_and_a_redelivery_runs_it_again(make_bot, runs):
    bot = make_bot()
    failed = fail(bot)
    assert (failed.event, failed.attempt, failed.user_id) == (mention("bad"), 1, "web:U1")
    assert "in answer" in failed.error
    assert bot.resume() == 0
    assert [bot.dispatch(mention(text)) for text in ("next", "bad", "bad")] == [
        *("handled", "handled", "duplicate")
    ]
    assert (runs, bot.failed()) == ([("bad", 1), ("next", 1), ("bad", 2)], [])


def test_a_caller_gets_only_its_own_exception_and_a_rerun_goes_to_the_back(make_bot, gate, runs):
    bot = make_bot()
    fail(bot, "bad 1")
    with gate.holding(bot, mention("slow")) as holder:
        assert [bot.dispatch(mention(text)) for text in ("bad 2", "bad 1")] == ["queued"] * 2
    assert holder.result() == "handled"
    assert runs[1:] == [("slow", 1), ("bad 2", 1), ("bad 1", 2)]


def test_a_failing_holder_still_drains(make_bot, gate, runs):
    bot = make_bot()
    with gate.holding(bot, mention("slow bad")) as holder:
        bot.dispatch(mention("next"))
    assert isinstance(holder.exception(), ValueError)
    assert runs[-1] == ("next", 1)


def test_retry_and_discard(make_bot, make_channel, runs):
    bot, other = make_bot(), make_channel("other")
    first, second = fail(bot, "bad 1").turn_id, fail(bot, "bad 2").turn_id
    assert (other.retry(first), other.discard(first), bot.retry("no\0such")) == (False,) * 3
    assert [asyncio.run(bot.aretry(first)), bot.retry(first)] == [True, False]
    assert [bot.discard(second), bot.discard(second), bot.retry(second)] == [True, False, False]
    assert (runs[2:], bot.failed()) == ([("bad 1", 2)], [])
    assert bot.dispatch(mention("bad 2")) == "duplicate"


def test_a_failed_turn_ends_with_its_retention(make_bot, store, runs):
    bot = make_bot(failed_retention=0.05)
    for text in ("bad 1", "bad 2", "bad 3"):
        with pytest.raises(ValueError):
            bot.dispatch(mention(text))
    outlast(store)
    assert bot.failed() == []
    assert fail(make_bot(), "bad 1").attempt == 1
    assert store.cleanup_expired(dry_run=True, batch_size=1)["turns"] == 2
    assert [store.cleanup_expired(batch_size=1)["turns"] for _ in range(2)] == [2, 0]


def test_a_rerun_repeats_no_step_entry_or_token(make_channel):
    channel, calls, seen = make_channel(transcripts=TranscriptsConfig()), [], []

    @channel.on_message
    def answer(thread, message):
        draft = thread.once("draft", lambda: calls.append("draft") or ("a", 1))
        thread.once("note", lambda: thread.transcript.append("inside a step"))
        thread.once("count", lambda: thread.update_state(lambda count: (count or 0) + 1))
        tokens = thread.approval("refund", 1, choices=["yes", "no"]), thread.callback("more", 2)
        seen.append((thread.turn_id, draft, tokens))
        thread.transcript.append("first")
        if thread.attempt == 1:
            raise ValueError("bad")
        thread.transcript.append("second")

    channel.retry(fail(channel).turn_id)
    assert (calls, seen[0][1], channel.thread("c").state()) == (["draft"], ["a", 1], 1)
    assert seen[0] == seen[1]
    assert texts(channel.transcripts.list("web:U1")) == ["bad", "inside a step", "first", "second"]
    assert len(channel.export_user("web:U1")["actions"]) == 2


def test_a_turn_that_first_ran_inside_anothers_step_repeats_no_entry(make_bot, make_channel):
    inner, outer = make_bot(transcripts=TranscriptsConfig()), make_channel("outer")
    outer.on_message(lambda thread, message: thread.once("relay", lambda: fail(inner).turn_id))
    outer.dispatch(mention())
    assert inner.dispatch(mention("bad")) == "handled"
    assert texts(inner.transcripts.list("web:U1")) == ["bad"]


def test_a_failed_transcript_write_loses_no_message(make_bot, store, runs, monkeypatch):
    # Under a cap, a turn is stored first, and its attempt writes the entry.
    bot = make_bot(transcripts=TranscriptsConfig(), max_running_per_tenant=1)

    def down(*args):
        raise StoreUnavailable("down")

    monkeypatch.setattr("chat_state.runtime.effects.lease.PATIENCE", 0.05)
    monkeypatch.setattr(store.storage.transcripts, "append", down)
    with pytest.raises(StoreUnavailable):
        bot.dispatch(mention())
    monkeypatch.undo()
    assert (bot.failed(), bot.resume(), runs) == ([], 1, [("hi", 2)])
    assert texts(bot.transcripts.list("web:U1")) == ["hi"]


def test_the_commit_that_starts_a_turn_has_its_entry_and_owner(make_bot, runs, monkeypatch):
    bot = make_bot(transcripts=TranscriptsConfig())
    bot.thread("c").set_state("private")

    def down(*args):
        raise SystemExit

    monkeypatch.setattr("chat_state.runtime.engine.dependents.merged_into", down)
    with pytest.raises(SystemExit):
        bot.dispatch(replace(mention(), is_private=True))
    monkeypatch.undo()
    assert (runs, texts(bot.transcripts.list("web:U1"))) == ([], ["hi"])
    assert [each["state"] for each in bot.export_user("web:U1")["conversations"]] == ["private"]
    assert (bot.resume(), runs) == (1, [("hi", 2)])
    assert texts(bot.transcripts.list("web:U1")) == ["hi"]


def test_a_thread_is_fenced_once_its_turn_is_over(make_channel):
    channel, threads = make_channel(), []
    channel.on_message(lambda thread, message: threads.append(thread))
    channel.dispatch(mention())
    with pytest.raises(LeaseLost):
        threads[0].set_state(1)


def test_a_hung_handler_times_out_and_the_conversation_moves_on(make_channel, gate, runs):
    channel = make_channel(concurrency="serial", turn_timeout=1.5)

    @channel.on_message
    def answer(thread, message):
        if message.text == "hang":
            channel.dispatch(mention("next"))
            gate.wait()
        thread.set_state(message.text)

    with gate.holding(channel, mention("hang")) as hung:
        wait_until(lambda: channel.thread("c").state() == "next")
    assert isinstance(hung.exception(), LeaseLost)
    assert "turn_timeout" in channel.failed()[0].error
    assert (channel.dispatch(mention("hang")), channel.thread("c").state()) == ("duplicate", "next")


@pytest.mark.backends("sqlite", "memory")
@pytest.mark.parametrize("entry", ["dispatch", "adispatch"])
def test_an_async_handler_that_times_out_is_cancelled(make_channel, entry):
    channel, cancelled = make_channel(turn_timeout=0.3), threading.Event()

    @channel.on_message
    async def answer(thread, message):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with pytest.raises(LeaseLost, match="turn_timeout"):
        asyncio.run(getattr(channel, entry)(mention()))
    assert cancelled.wait(30)
    assert len(channel.failed()) == 1


@pytest.mark.parametrize("cancel_during", ["a", "b"])
def test_an_accepted_turn_outlives_a_caller_that_is_cancelled(make_channel, runs, cancel_during):
    channel = make_channel(concurrency="serial")

    async def main():
        started, go, done = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def reply(text):
            if text == cancel_during:
                started.set()
                await go.wait()
            runs.append(text)

        @channel.on_message
        async def answer(thread, message):
            if message.text == "a":
                assert await channel.adispatch(mention("b")) == "queued"
            await thread.aonce("reply", lambda: reply(message.text))
            if message.text == "b":
                done.set()

        holder = asyncio.create_task(channel.adispatch(mention("a")))
        await started.wait()
        holder.cancel()
        with pytest.raises(asyncio.CancelledError):
            await holder
        go.set()
        await done.wait()

    asyncio.run(main())
    wait_until(lambda: not list(channel.store.storage.turns.busy(channel.scope)))
    assert (runs, channel.failed()) == (["a", "b"], [])


def test_a_turn_whose_loop_closes_goes_on_in_the_background(make_channel, runs):
    channel = make_channel()

    async def main():
        started = asyncio.Event()

        @channel.on_message
        async def answer(thread, message):
            if thread.attempt == 1:
                started.set()
                await asyncio.Event().wait()
            runs.append(thread.attempt)

        channel.task = asyncio.create_task(channel.adispatch(mention()))
        await started.wait()

    asyncio.run(main())
    assert (wait_until(lambda: runs), channel.failed()) == ([2], [])


@pytest.mark.backends("sqlite", "memory")
def test_a_handler_that_cancels_itself_fails_like_any_other(make_channel, runs):
    channel = make_channel(concurrency="serial")

    @channel.on_message
    async def answer(thread, message):
        runs.append(message.text)
        if message.text == "a":
            await channel.adispatch(mention("b"))
            raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        channel.dispatch(mention("a"))
    assert (runs, len(channel.failed())) == (["a", "b"], 1)


def test_a_turn_that_a_shutdown_interrupts_runs_again(make_channel, runs):
    channel = make_channel()

    @channel.on_message
    def answer(thread, message):
        runs.append(thread.attempt)
        if thread.attempt == 1:
            raise SystemExit

    with pytest.raises(SystemExit):
        channel.dispatch(mention())
    assert (channel.failed(), asyncio.run(channel.aresume()), runs) == ([], 1, [1, 2])

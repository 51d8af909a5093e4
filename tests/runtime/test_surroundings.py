"""What a turn sees of its caller, and what it may cost them."""

import asyncio
import threading
from contextvars import ContextVar

import pytest
from django.db import connections

from chat_state import models
from chat_state.process.threads import handler_pool
from chat_state.runtime.engine.admission import Admission
from chat_state.testing.helpers import outlast, wait_until
from tests.support.events import mention

pytestmark = pytest.mark.backends("sqlite")
signed_in, local = ContextVar("signed_in", default=None), threading.local()


def call(channel, entry, *arguments):
    result = getattr(channel, entry)(*arguments)
    return asyncio.run(result) if entry.startswith("a") else result


def record(channel, *events):
    for event in events:
        Admission(channel.setup, event).admit()


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("entry", ["dispatch", "adispatch"])
def test_only_the_callers_own_turn_sees_its_context(make_channel, entry, is_async):
    channel, seen = make_channel(concurrency="serial"), {}

    def answer(thread, message):
        seen[message.text] = signed_in.get(), message.text == "bob's" and vars(local).get("user")

    async def answer_async(thread, message):
        seen[message.text] = signed_in.get(), None

    channel.on_message(answer_async if is_async else answer)
    record(channel, mention("bob's"))
    token, local.user = signed_in.set("ann"), "ann"
    assert call(channel, entry, mention("ann's")) == "handled"
    signed_in.reset(token)
    assert (seen["bob's"], seen["ann's"][0]) == ((None, None), "ann")


def test_async_handlers_under_sync_entry_points_share_one_loop(make_channel):
    channel, loops = make_channel(), []

    @channel.on_message
    async def answer(thread, message):
        loops.append(asyncio.get_running_loop())
        await models.Lock.objects.acount()

    channel.dispatch(mention("a"))
    record(channel, mention("b"))
    channel.resume()
    channel.dispatch(mention("c"))
    assert (len(loops), len(set(loops)), loops[0].is_running()) == (3, 1, True)


@pytest.mark.parametrize("entry", ["dispatch", "adispatch"])
def test_a_caller_hands_a_long_queue_to_the_background(
    make_channel, store, gate, monkeypatch, entry
):
    monkeypatch.setattr("chat_state.runtime.engine.runner.CALLERS_TIME", 0.05)
    channel, ran = make_channel(concurrency="serial"), []

    @channel.on_message
    def answer(thread, message):
        outlast(store, 0.05) if message.text == "0" else gate.wait()
        ran.append(message.text)

    record(channel, *(mention(str(number)) for number in range(3)))
    assert (call(channel, entry, mention("own")), ran) == ("queued", ["0"])
    gate.open()
    wait_until(lambda: len(ran) == 4)
    assert ran == [*"012", "own"]


@pytest.mark.parametrize("entry", ["resume", "aresume"])
def test_a_hung_handler_holds_up_no_other_conversation(make_channel, entry):
    channel, ran = make_channel(), []

    @channel.on_message
    def answer(thread, message):
        if message.conversation == "0":
            wait_until(lambda: len(ran) == 19)
        ran.append(message.conversation)

    record(channel, *(mention(conversation=str(number)) for number in range(20)))
    assert (call(channel, entry), ran[-1], channel.failed()) == (20, "0", [])


def test_resume_does_not_wait_for_a_handler_past_its_timeout(make_channel, gate):
    channel = make_channel(concurrency="serial", turn_timeout=0.5)
    channel.on_message(lambda thread, message: message.text == "hang" and gate.wait())
    record(channel, mention("hang"), mention("next"))
    assert (channel.resume(), len(channel.failed())) == (2, 1)
    gate.open()


@pytest.mark.backends("redis")
@pytest.mark.parametrize("entry", ["resume", "aresume"])
def test_a_connection_that_one_turn_broke_fails_no_other(make_channel, entry):
    channel = make_channel(concurrency="serial")

    @channel.on_message
    def answer(thread, message):
        with connections["postgres"].cursor() as cursor:
            ending = "pg_terminate_backend(pg_backend_pid())" if message.text == "0" else "1"
            cursor.execute(f"SELECT {ending}")

    record(channel, *(mention(str(number)) for number in range(7)))
    assert (call(channel, entry), [turn.event.text for turn in channel.failed()]) == (7, ["0"])


@pytest.mark.backends("memory")
def test_a_turn_that_waits_for_a_thread_loses_none_of_its_time(make_channel, store):
    channel = make_channel(turn_timeout=2)
    channel.on_message(lambda thread, message: outlast(store, 0.5))

    async def main():
        events = [mention(conversation=str(number)) for number in range(5 * handler_pool.limit)]
        return await asyncio.gather(*map(channel.adispatch, events))

    assert set(asyncio.run(main())) == {"handled"}

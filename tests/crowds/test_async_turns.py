import asyncio
import threading
import time
from contextvars import ContextVar

import pytest
from asgiref.sync import sync_to_async

from chat_state import signals
from chat_state.testing.helpers import wait_until
from tests.support.events import mention

pytestmark = pytest.mark.backends("postgres", "redis")


def send(bot, count):
    for number in range(count):
        bot.dispatch(mention(conversation=f"c{number}", actor=f"U{number}"))


async def until(flag):
    while not flag.is_set():  # noqa: ASYNC110
        await asyncio.sleep(0.05)


def test_waiting_turns_hold_no_thread(make_channel, settings):
    settings.CHAT_STATE_THREADS = {"background": 2}
    bot, inside, done, go = make_channel(delivery="background"), [], [], threading.Event()
    bot.on_timer("a sync handler beside it")(lambda thread, timer: None)
    before = threading.active_count()

    @bot.on_message
    async def answer(thread, message):
        await sync_to_async(inside.append)(1)
        await until(go)
        done.append(await thread.aonce("step", lambda: 1))

    send(bot, 200)
    try:
        wait_until(lambda: len(inside) == 200)
        assert threading.active_count() - before < 60
    finally:
        go.set()
    wait_until(lambda: len(done) == 200)


def test_no_more_run_than_the_setting_says(make_channel, settings):
    settings.CHAT_STATE_MAX_TURNS = 3
    bot, inside, seen = make_channel(delivery="background"), set(), []

    @bot.on_message
    async def answer(thread, message):
        inside.add(thread.turn_id)
        await asyncio.sleep(0.1)
        seen.append(len(inside))
        inside.remove(thread.turn_id)

    send(bot, 12)
    wait_until(lambda: len(seen) == 12)
    assert max(seen) <= 3


def test_a_turns_sync_calls_keep_their_order_and_their_context(make_channel):
    bot, calls, own = make_channel(delivery="background"), [], ContextVar("own")

    def note(number):
        time.sleep(0.01 * (3 - number))
        calls.append((own.get(), number))

    @bot.on_message
    async def answer(thread, message):
        own.set(thread.conversation)
        await asyncio.gather(*map(sync_to_async(note), range(3)))

    send(bot, 4)
    wait_until(lambda: len(calls) == 12)
    assert all([n for key, n in calls if key == f"c{c}"] == [0, 1, 2] for c in range(4))


def test_a_handler_that_blocks_the_loop_is_named_and_costs_no_lease(make_channel, caplog):
    bot, ended = make_channel(delivery="background", lock_ttl=1), []
    has_begun, has_blocked = threading.Event(), threading.Event()

    @bot.on_message
    async def careless_handler(thread, message):
        if message.text == "block":
            time.sleep(2.5)  # noqa: ASYNC251
            has_blocked.set()
        else:
            has_begun.set()
            await until(has_blocked)
        await thread.aset_state(message.text)
        ended.append(thread.attempt)

    bot.dispatch(mention("wait"))
    assert has_begun.wait(30)
    bot.dispatch(mention("block", conversation="other"))
    wait_until(lambda: len(ended) == 2)
    [warning] = [each for each in caplog.messages if "blocked the event loop" in each]
    assert ended == [1, 1] and "careless_handler" in warning


def test_a_receiver_that_blocks_holds_up_no_other_turn(make_channel, gate):
    bot, finished = make_channel(), []

    @bot.on_message
    async def answer(thread, message):
        pass

    def receive(conversation, **_):
        gate.wait() if conversation == "c0" else finished.append(conversation)

    async def main():
        await asyncio.gather(*(bot.adispatch(mention(conversation=f"c{n}")) for n in range(20)))

    signals.turn_finished.connect(receive, bot)
    (crowd := threading.Thread(target=asyncio.run, args=[main()])).start()
    try:
        wait_until(lambda: len(finished) == 19)
    finally:
        gate.open(), crowd.join()


def test_a_crowd_that_arrives_at_once_keeps_to_the_setting(make_channel, settings):
    settings.CHAT_STATE_MAX_TURNS = 3
    bot, inside, seen = make_channel(delivery="background"), set(), []

    @bot.on_message
    async def answer(thread, message):
        inside.add(thread.turn_id)
        await thread.aset_state(1)
        seen.append(len(inside))
        inside.remove(thread.turn_id)

    async def main():
        await asyncio.gather(*(bot.adispatch(mention(conversation=f"c{n}")) for n in range(30)))

    asyncio.run(main())
    wait_until(lambda: len(seen) == 30)
    assert max(seen) <= 3

"""Our code runs on the caller's event loop, whatever that loop and its other tasks do."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest
from django.db import connections

from chat_state import signals
from chat_state.exceptions import StoreUnavailable
from chat_state.internals import running_loop
from chat_state.process.batching import Batcher
from chat_state.process.waiting import run_on_loop
from chat_state.testing.helpers import outlast, wait_until
from tests.support.events import mention

pytestmark = pytest.mark.backends("postgres", "redis", "sqlite")


@pytest.mark.parametrize("is_sent", [True, False])
def test_a_handler_that_blocks_the_loop_costs_a_claim_nothing(make_channel, store, is_sent):
    """The other turn's claim has been committed, or has only been decided."""
    bot, other, commit, claims = make_channel(lock_ttl=0.6), [], store.storage.turns.commit, []
    conversation, thread_pool = bot.scope.conversation("b"), ThreadPoolExecutor(1)
    store.storage.turns.commit = lambda *arguments: claims.append(1) or commit(*arguments)

    def is_ready():
        head = thread_pool.submit(store.storage.turns.load, conversation).result().head
        return head.unfinished if is_sent else len(claims) == 2

    @bot.on_message
    async def answer(thread, message):
        if thread.conversation == "b":
            return await thread.aset_state(thread.attempt)
        dispatch = bot.adispatch(mention(conversation="b"))
        other.append(asyncio.get_running_loop().create_task(dispatch, context=Context()))
        while not (is_ready() or other[0].done()):
            await asyncio.sleep(0)
            time.sleep(0.01)  # noqa: ASYNC251
        thread_pool.submit(outlast, store, 1).result()
        assert not is_sent or thread_pool.submit(bot.resume).result() == 0
        return None

    async def main():
        return await bot.adispatch(mention(conversation="a")), await other[0]

    outcomes = asyncio.run(main())
    thread_pool.submit(connections.close_all).result()
    assert (outcomes, bot.thread("b").state()) == (("handled", "handled"), 1)


def test_a_claim_that_is_slow_to_commit_is_still_renewed(make_channel, store):
    """The loop is blocked from just before the commit until long after it."""
    bot, turns, thread_pool = make_channel(lock_ttl=0.6), store.storage.turns, ThreadPoolExecutor(1)
    commit, renew_all, rounds, resumed = turns.commit, turns.renew_all, [], []

    def renew_and_count(leases):
        rounds.append(left := renew_all(leases))
        return left

    def slow_commit(*arguments):
        turns.commit = commit
        thread_pool.submit(wait_until, lambda: rounds).result()
        is_made = thread_pool.submit(commit, *arguments).result()
        thread_pool.submit(outlast, store, 1).result()
        resumed.append(thread_pool.submit(bot.resume).result())
        return is_made

    @bot.on_message
    async def answer(thread, message):
        await thread.aset_state(thread.attempt)

    turns.commit, turns.renew_all = slow_commit, renew_and_count
    outcome = asyncio.run(bot.adispatch(mention()))
    thread_pool.submit(connections.close_all).result()
    assert (rounds[0], resumed, outcome, bot.thread("c").state()) == ({}, [0], "handled", 1)


def test_a_loop_that_starts_tasks_eagerly(make_channel):
    """Python 3.11 has no such loop, and runs this on a plain one."""
    bot = make_channel()

    @bot.on_message
    async def answer(thread, message):
        await thread.aset_state(1)

    async def main():
        asyncio.get_running_loop().set_task_factory(getattr(asyncio, "eager_task_factory", None))
        return await bot.adispatch(mention())

    assert (asyncio.run(main()), bot.thread("c").state()) == ("handled", 1)


def test_handlers_of_the_log_run_off_the_loop(make_channel, caplog):
    bot, loops = make_channel(), []
    bot.on_message(lambda thread, message: None)
    caplog.set_level(logging.DEBUG, "chat_state")
    caplog.handler.addFilter(note := lambda record: loops.append(running_loop()))
    asyncio.run(bot.adispatch(mention()))
    caplog.handler.removeFilter(note)
    assert loops == [None, None]


@pytest.mark.backends("redis")
def test_more_receivers_than_threads_may_each_dispatch(make_channel):
    first, second, seen = make_channel("first"), make_channel("second"), []
    for bot in (first, second):
        bot.on_message(lambda thread, message: None)

    async def forward(conversation, **_):
        await asyncio.sleep(0.2)
        await second.adispatch(mention(conversation=conversation))

    async def main():
        await asyncio.gather(*(first.adispatch(mention(conversation=str(n))) for n in range(20)))

    signals.turn_finished.connect(forward, first)
    signals.turn_finished.connect(count := lambda **_: seen.append(1), second)
    asyncio.run(main())
    assert len(seen) == 20 and count


def test_an_interrupted_batch_fails_its_calls_and_no_later_one():
    def send(requests):
        if requests == ["interrupt"]:
            raise KeyboardInterrupt
        return requests

    batcher, loop = Batcher(send, 10), asyncio.new_event_loop()
    call = loop.create_task(run_on_loop(batcher.call, "interrupt"))
    with pytest.raises(KeyboardInterrupt):
        loop.run_until_complete(call)
    with pytest.raises(StoreUnavailable):
        loop.run_until_complete(call)
    assert loop.run_until_complete(run_on_loop(batcher.call, "next")) == "next"
    loop.close()

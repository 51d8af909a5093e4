"""Turns that have lost two workers, most of them only for sharing a process with another."""

import asyncio
from collections import Counter
from functools import partial

import pytest

from chat_state.runtime.engine import claims
from chat_state.runtime.engine.admission import Admission
from chat_state.runtime.upkeep.watcher import watcher
from chat_state.testing.helpers import outlast, wait_until
from tests.support.events import mention
from tests.support.processes import die

pytestmark = pytest.mark.backends("postgres", "redis")
LEASE = 1.5


@pytest.fixture
def run_crowd(make_channel, store, children, tape):
    """Admits so many turns, and starts new processes until none is left. Gives the channel."""

    def deploy(handler):
        channel = make_channel(delivery="background", lock_ttl=LEASE)
        channel.on_message(handler)
        return channel

    def work(handler):
        channel, decide = deploy(handler), claims._decide
        claims._decide = lambda *arguments: tape.add("decision") or decide(*arguments)
        watcher.start()
        wait_until(lambda: not list(store.storage.turns.busy(channel.scope)), 120)

    def run(handler, count):
        channel = deploy(handler)
        for number in range(count):
            Admission(channel.setup, mention(conversation=str(number))).admit()
        while (child := children.fork(partial(work, handler))).was_killed():
            outlast(store, LEASE)
        child.result()
        return channel

    return run


@pytest.mark.quick_for([2, "redis"])
@pytest.mark.parametrize("kills", [2, 3])
def test_a_crowd_drains_in_a_few_rounds_after_kills_that_none_of_it_caused(run_crowd, tape, kills):
    running, started = set(), Counter()

    async def answer(thread, message):
        started[thread.attempt] += 1
        if not running:
            tape.add("round", thread.attempt)
        running.add(thread.turn_id)
        if len(tape.read("kill")) < kills:
            if started.total() == (100 if thread.attempt < 3 else 10):
                tape.add("kill"), die()
            await asyncio.Event().wait()
        await asyncio.sleep(0.5)
        running.remove(thread.turn_id)
        tape.add("end", thread.conversation)

    channel = run_crowd(answer, 100)
    assert (channel.failed(), len(tape.read("end"))) == ([], 100)
    assert len(tape.read("round")) - kills <= 10
    assert len(tape.read("decision")) < 200 * (kills + 2)


@pytest.mark.backends("redis")
@pytest.mark.volume
def test_a_killer_in_a_crowd_is_the_only_one_set_aside(run_crowd, tape):
    async def answer(thread, message):
        await asyncio.sleep(0.3)
        if thread.conversation == "7":
            die()
        await asyncio.sleep(30 if thread.attempt == 1 else 0.2)
        tape.add("end", thread.conversation)

    channel = run_crowd(answer, 30)
    assert [turn.conversation for turn in channel.failed()] == ["7"]
    assert len({name for [name] in tape.read("end")}) == 29


def test_a_new_killer_is_not_blamed_on_the_suspect_that_ran_first(make_channel, store, children):
    def deploy():
        channel = make_channel(lock_ttl=0.3)

        @channel.on_message
        def answer(thread, message):
            if thread.conversation == "killer" or thread.attempt < 3:
                die()
            if thread.attempt == 3:
                channel.dispatch(mention(conversation="killer"))
            thread.set_state("answered")

        return channel

    for _ in range(3):
        assert children.fork(lambda: deploy().dispatch(mention())).was_killed()
        outlast(store, 0.3)
    (channel := deploy()).dispatch(mention())
    assert (channel.failed(), channel.thread("c").state()) == ([], "answered")

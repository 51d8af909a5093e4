"""Replies that are lost, and connections that are cut, silent, slow or locked."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from django.db import connections, transaction

from chat_state import TranscriptsConfig, models
from chat_state.exceptions import StoreUnavailable
from chat_state.runtime.engine.admission import Admission
from chat_state.runtime.engine.claims import lease_terms
from chat_state.runtime.engine.renewal import Renewals
from chat_state.stores.records import Fence
from chat_state.testing.helpers import outlast, wait_until
from tests.reruns.flaky import Rows
from tests.support.events import mention

pytestmark = pytest.mark.backends("postgres", "mariadb", "redis")
SERVERS = pytest.mark.backends("postgres", "mariadb")
LEASE = 2.0


def send_until_accepted(channel, event):
    def accepted():
        with suppress(StoreUnavailable):
            return channel.dispatch(event)

    return wait_until(accepted)


def is_drained(channel):
    with suppress(StoreUnavailable):
        return channel.resume() >= 0 and not list(channel.store.storage.turns.busy(channel.scope))


@pytest.fixture
def ten_turns(gate):
    """Runs ten turns, each in a step that waits at the gate, and gives a call that ends them."""
    replies, pool = Counter(), ThreadPoolExecutor(10)

    def start(channel):
        def reply(thread):
            replies[thread.conversation] += 1
            gate.wait()

        def send(number):
            try:
                return channel.dispatch(mention(conversation=str(number)))
            finally:
                connections.close_all()

        def finish():
            gate.open()
            assert [outcome.result() for outcome in outcomes] == ["handled"] * 10
            wait_until(lambda: is_drained(channel))
            assert (list(replies.values()), channel.failed()) == ([1] * 10, [])

        channel.on_message(lambda thread, _: thread.once("reply", lambda: reply(thread)))
        outcomes = [pool.submit(send, number) for number in range(10)]
        wait_until(lambda: len(replies) == 10)
        return finish

    yield start
    gate.open()
    pool.shutdown()


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("count", "loss"), [(40, 0.05), pytest.param(1000, 0.03, marks=pytest.mark.volume)]
)
def test_lost_replies_repeat_nothing(make_channel, backend, store, proxy, count, loss):
    channel = make_channel(
        adapter=proxy.store, concurrency="serial", transcripts=TranscriptsConfig()
    )
    replies = []

    @channel.on_message
    def answer(thread, message):
        thread.update_state(lambda n: (n or 0) + 1)
        thread.once("reply", lambda: replies.append(message.text))
        thread.callback("more", None)
        if backend != "redis":
            thread.once("row", Rows(proxy.store).add, atomic=True)

    proxy.loss.value, sent = loss, [str(number) for number in range(count)]
    for text in sent:
        send_until_accepted(channel, mention(text))
    proxy.loss.value = 0
    wait_until(lambda: is_drained(channel))
    export = channel.export_user("web:U1")
    assert proxy.lost.value > count / 10
    assert (replies, channel.thread("c").state(), channel.failed()) == (sent, count, [])
    assert len(export["transcripts"]) == len(export["actions"]) == count
    assert backend == "redis" or len(Rows(store).names()) == count


def test_connections_that_are_cut_during_a_step_repeat_no_reply(make_channel, proxy, ten_turns):
    finish = ten_turns(make_channel(adapter=proxy.store))
    proxy.cut()
    wait_until(lambda: not proxy.open.value)
    finish()


def test_a_step_that_ends_during_a_long_outage_is_recorded_after_it(
    make_channel, proxy, monkeypatch
):
    monkeypatch.setattr("chat_state.runtime.effects.lease.PATIENCE", 0.05)
    channel, replies = make_channel(adapter=proxy.store), []

    def reply():
        replies.append(1)
        proxy.loss.value = 1
        proxy.cut()
        wait_until(lambda: not proxy.open.value)

    channel.on_message(
        lambda thread, _: thread.set_state([thread.once("reply", reply), thread.attempt])
    )
    with pytest.raises(StoreUnavailable):
        channel.dispatch(mention())
    proxy.loss.value = 0
    wait_until(lambda: not list(channel.store.storage.turns.busy(channel.scope)))
    assert (replies, channel.thread("c").state()) == ([1], [None, 2])


def test_outages_longer_than_the_lease_are_no_deaths(make_channel, store, proxy):
    channel = make_channel(adapter=proxy.store, lock_ttl=0.5)

    @channel.on_message
    def answer(thread, message):
        if thread.attempt <= 3:
            proxy.loss.value = 1
            proxy.cut()
            outlast(store, 0.7)
            proxy.loss.value = 0
        thread.set_state(thread.attempt)

    send_until_accepted(channel, mention())
    wait_until(lambda: is_drained(channel))
    assert (channel.thread("c").state() >= 4, channel.failed()) == (True, [])


@pytest.mark.quick_for(["postgres"], ["redis"])
def test_silent_connections_cost_no_lease(make_channel, store, proxy, ten_turns):
    finish = ten_turns(make_channel(adapter=proxy.make_store(timeout=1), lock_ttl=LEASE))
    outlast(store, LEASE / 2)
    proxy.silence()
    outlast(store, 1.5 * LEASE)
    finish()


@pytest.mark.quick_for(["postgres"])
def test_a_frozen_store_holds_up_no_other(make_channel, store, proxy, ten_turns, gate):
    frozen = make_channel("frozen", adapter=proxy.store, lock_ttl=LEASE)
    frozen.on_message(lambda thread, message: proxy.silence(also_new=True) or gate.wait())

    async def main():
        stuck = [asyncio.create_task(proxy.store.aget("k")) for _ in range(40)]
        await asyncio.sleep(0)
        assert await store.aset("k", 1) == 1
        assert not any(task.done() for task in stuck)

    with gate.holding(frozen, mention()):
        finish = ten_turns(make_channel(lock_ttl=LEASE))
        asyncio.run(main())
        outlast(store, 1.5 * LEASE)
        proxy.cut()
        proxy.silence()
        finish()
    wait_until(lambda: not Renewals.of(proxy.store)._renew_at)


@SERVERS
def test_a_locked_row_holds_up_no_other_lease(make_channel, store, gate, ten_turns):
    locked = make_channel("locked", lock_ttl=LEASE)
    locked.on_message(lambda thread, message: gate.wait())
    with gate.holding(locked, mention()):
        finish = ten_turns(make_channel(lock_ttl=LEASE))
        turns = models.Turn.objects.using(store.using)
        turn_id = turns.get(scope=locked.scope.id).id
        with transaction.atomic(store.using):
            turns.select_for_update().get(id=turn_id)
            outlast(store, 1.5 * LEASE)
        finish()


@pytest.fixture
def small_tables(store):
    """Without what earlier tests left in them."""
    tables = (models.TurnStep, models.Turn, models.TranscriptEntry)
    for model in (models.ReplyChunk, *tables):
        model.objects.using(store.using).all().delete()
    return tables


@SERVERS
@pytest.mark.usefixtures("small_tables")
@pytest.mark.parametrize("count", [2, 4, 11, 40])
def test_a_renewal_passes_over_each_locked_row_in_a_small_table(make_channel, store, count):
    """There MariaDB would rather scan the table than use its key."""
    bot, turns = make_channel(), store.storage.turns
    bot.on_message(lambda thread, message: None)
    admissions = (Admission(bot.setup, mention(conversation=str(n))) for n in range(count))
    claimed = [each.admit(lease_terms(bot.setup)).claim.turn for each in admissions]
    fences = [Fence(turn.id, turn.owner) for turn in claimed]
    rows = models.Turn.objects.using(store.using)
    for length, locked in enumerate(fences[:4], 1):
        for asked in (fences, [fence for fence in fences if fence != locked]):
            with transaction.atomic(store.using):
                rows.select_for_update().get(id=locked.turn_id)
                left = turns.renew_all(dict.fromkeys(asked, 1000 * length))
            assert {f for f in asked if left[f] < 1000 * length - 500} <= {locked}


@SERVERS
@pytest.mark.parametrize("count", [1, 3, 30])
def test_locked_rows_in_small_tables_hold_up_no_other_conversation(
    make_channel, store, small_tables, count
):
    bot = make_channel(concurrency="serial", transcripts=TranscriptsConfig(max_per_user=2))

    @bot.on_message
    def answer(thread, message):
        for number in range(count):
            thread.once(str(number), lambda: None)
            thread.transcript.append("an answer")
        assert message.conversation == "free", "It keeps its rows."

    with pytest.raises(AssertionError):
        bot.dispatch(mention(conversation="locked", actor="other"))
    with transaction.atomic(store.using), ThreadPoolExecutor(1) as pool:
        for model in small_tables:
            assert list(model.objects.using(store.using).select_for_update())
        sending = pool.submit(bot.dispatch, mention(conversation="free"))
        assert sending.result() == "handled"
        for number in range(count + 1):
            Admission(bot.setup, mention(str(number), conversation="free")).admit()
        assert pool.submit(bot.cancel, "free").result() == count + 1
        pool.submit(connections.close_all)


@pytest.mark.parametrize("was_connected", [False, True])
def test_a_server_that_has_vanished_is_unavailable(make_channel, proxy, was_connected):
    store = proxy.make_store(timeout=0.3)
    if was_connected:
        store.get("k")
        asyncio.run(store.aget("k"))
    proxy.silence(also_new=True)
    for call in (lambda: store.get("k"), lambda: asyncio.run(store.aget("k"))):
        with pytest.raises(StoreUnavailable):
            call()
    proxy.silence()
    assert store.get("k") is None


def test_an_idle_connection_that_the_server_closed_fails_no_call(proxy):
    assert proxy.store.list_append("k", 1) == asyncio.run(proxy.store.alist_append("other", 1)) == 1
    proxy.cut()
    wait_until(lambda: not proxy.open.value)
    assert proxy.store.list_append("k", 2) == asyncio.run(proxy.store.alist_append("other", 2)) == 2


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("count", "lease"), [(60, 2), pytest.param(2000, 5, marks=pytest.mark.volume)]
)
@pytest.mark.quick_for(["mariadb"])
def test_many_running_turns_10_ms_away_lose_no_lease(make_channel, store, proxy, count, lease):
    channel, started = make_channel(adapter=proxy.store, lock_ttl=lease), Counter()
    proxy.delay.value = 0.01

    async def main():
        go = asyncio.Event()

        @channel.on_message
        async def answer(thread, message):
            started[thread.conversation] += 1
            if len(started) == count:
                await asyncio.to_thread(
                    lambda: (outlast(store, 1.5 * lease), connections.close_all())
                )
                go.set()
            await go.wait()
            await thread.asubscribe()

        events = [mention(conversation=str(number)) for number in range(count)]
        return await asyncio.gather(*map(channel.adispatch, events))

    assert set(asyncio.run(main())) == {"handled"}
    assert (set(started.values()), is_drained(channel), channel.failed()) == ({1}, True, [])
    assert proxy.open.value <= 20

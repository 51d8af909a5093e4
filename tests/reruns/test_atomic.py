"""``once(..., atomic=True)`` writes the user's rows exactly once."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync
from django.db import connections, transaction

from chat_state.exceptions import InvalidValue, LeaseLost
from chat_state.runtime.engine.admission import Admission
from chat_state.testing.helpers import outlast, wait_until
from tests.reruns.flaky import Flaky, Rows, fail_first, rerun
from tests.support.backends import DATABASES
from tests.support.events import mention
from tests.support.processes import die, freeze

pytestmark = pytest.mark.backends(*DATABASES)
SERVERS = pytest.mark.backends("postgres", "mariadb")
LEASE = 1.0
MOMENTS = ["in the function", "before the commit", "after the commit"]


@pytest.fixture
def rows(store):
    return Rows(store)


@pytest.fixture
def make_bot(make_channel, store, rows, tape):
    """Its first attempt calls ``strike`` at the given moment of an atomic step."""

    def make(moment=None, strike=None):
        channel = make_channel(lock_ttl=LEASE)

        @channel.on_message
        def answer(thread, message):
            def write():
                pk, connection = rows.add(), connections[store.using]
                tape.add("wrote", thread.attempt)
                if moment == "in the function":
                    strike()
                elif moment == "before the commit":
                    commit = connection.commit
                    connection.commit = lambda: (vars(connection).pop("commit"), strike(), commit())
                elif moment == "after the commit":
                    transaction.on_commit(strike, store.using)
                return pk

            thread.set_state(thread.once("row", write, atomic=True))

        return channel

    return make


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_kill_leaves_one_row(make_bot, rows, children, tape, moment):
    assert children.fork(lambda: make_bot(moment, die).dispatch(mention())).was_killed()
    channel = make_bot()
    wait_until(channel.resume)
    assert rows.names() == ["row"]
    assert tape.read("wrote") == ([[1]] if moment == "after the commit" else [[1], [2]])


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.quick_for(["postgres"])
def test_a_freeze_past_the_lease_leaves_one_row(make_bot, backend, rows, children, tape, moment):
    def note_and_freeze():
        tape.add("frozen")
        freeze()

    def victim():
        with suppress(LeaseLost):
            make_bot(moment, note_and_freeze).dispatch(mention())

    frozen, channel = children.fork(victim), make_bot()
    tape.wait_for("frozen")
    until = channel.store.now() + 1.5 * LEASE
    wait_until(lambda: channel.store.now() > until)
    successor = children.fork(
        lambda: wait_until(lambda: channel.resume() or channel.thread("c").state())
    )
    if backend != "sqlite" and moment != "after the commit":  # SQLite has one writer.
        tape.wait_for("wrote", 2)
    frozen.signal(signal.SIGCONT)
    frozen.result()
    successor.result()
    assert rows.names() == ["row"]
    assert rows._all.filter(pk=channel.thread("c").state()).exists()


def test_a_function_that_raises_or_gives_no_json_leaves_no_row(make_channel, rows):
    channel = make_channel()

    async def later():
        pass

    @channel.on_message
    def answer(thread, message):
        for ending, error in [
            (lambda: 1 / 0, ZeroDivisionError),
            (object, InvalidValue),
            (later, InvalidValue),
        ]:
            with pytest.raises(error):
                thread.once("row", lambda end=ending: rows.add() and end(), atomic=True)
        assert rows.names() == []
        thread.once("row", rows.add, atomic=True, returns=None)

    assert (channel.dispatch(mention()), rows.names()) == ("handled", ["row"])


def test_an_async_handlers_step_runs_in_a_thread(make_channel, rows):
    channel, results = make_channel(), []

    @channel.on_message
    async def answer(thread, message):
        results.append(await thread.aonce("row", rows.add, atomic=True))
        fail_first(thread)

    with pytest.raises(Flaky):
        asyncio.run(channel.adispatch(mention("q1")))
    rerun(channel)
    assert (rows.names(), results[0]) == (["row"], results[1])


def test_in_the_handlers_own_transaction_the_step_shares_its_fate(flaky, store, rows):
    def answer(thread, message):
        with suppress(ZeroDivisionError), transaction.atomic(store.using):
            thread.once("row", rows.add, atomic=True)
            thread.once("row", lambda: 1 / 0, atomic=True)
        with transaction.atomic(store.using):
            thread.once("row", rows.add, atomic=True)
            with pytest.raises(InvalidValue, match="already"):
                thread.once("row", rows.add, atomic=True)
            thread.set_state(thread.attempt)
            fail_first(thread)

    rerun(channel := flaky(answer))
    assert (rows.names(), channel.thread("c").state()) == (["row"], 2)


@SERVERS
def test_a_transaction_on_another_database_is_refused(make_channel, rows):
    channel = make_channel()
    channel.on_message(transaction.atomic()(lambda t, m: t.once("row", rows.add, atomic=True)))
    with pytest.raises(InvalidValue, match="block on 'default'"):
        channel.dispatch(mention())


@SERVERS
def test_it_holds_up_no_renewal(make_channel, store, rows):
    channel = make_channel(lock_ttl=LEASE)

    @channel.on_message
    def answer(thread, message):
        with transaction.atomic(store.using):
            thread.once("row", lambda: rows.add() and outlast(store, 1.5 * LEASE), atomic=True)
            outlast(store, 1.5 * LEASE)

    def send(conversation):
        try:
            return channel.dispatch(mention(conversation=conversation))
        finally:
            connections.close_all()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(send, "ab")) == ["handled"] * 2
    assert (rows.names(), channel.resume(), channel.failed()) == (["row"] * 2, 0, [])


def test_resume_inside_a_transaction_waits_for_its_commit(make_channel, store, rows):
    channel = make_channel()
    channel.on_message(lambda thread, message: rows.add())
    Admission(channel.setup, mention()).admit()
    for rolls_back in (True, False):
        with transaction.atomic(store.using):
            assert (channel.resume(), async_to_sync(channel.aresume)()) == (0, 0)
            transaction.set_rollback(rolls_back, store.using)
        assert rows.names() == ([] if rolls_back else ["row"])

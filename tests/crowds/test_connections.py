"""The connections that handlers open through the ORM."""

import asyncio
import threading
from contextlib import ExitStack

import pytest
from django.contrib.auth.models import Group
from django.db import connections, transaction
from django.db.backends.signals import connection_created

from chat_state.testing.helpers import wait_until
from tests.crowds.test_async_turns import send, until
from tests.reruns.flaky import Rows

pytestmark = pytest.mark.backends("postgres", "mariadb")


@pytest.fixture
def opened(store):
    """Gives how many handlers' connections are open. ``most`` is the peak."""
    seen, main = set(), threading.current_thread()

    def count():
        return sum(each.connection is not None for each in seen.copy())

    def note(connection, **_):
        if connection.alias == store.using and threading.current_thread() is not main:
            seen.add(connection)
            count.most = max(count.most, count())

    count.most = 0
    connection_created.connect(note)
    yield count
    connection_created.disconnect(note)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_turn_that_waits_holds_none(make_channel, store, opened, is_async):
    bot, groups = make_channel(delivery="background"), Group.objects.using(store.using)
    inside, done, go = [], [], threading.Event()

    def answer(thread, message):
        inside.append(groups.count())
        assert go.wait(60)
        done.append((groups.exists(), thread.attempt)[1])

    async def aanswer(thread, message):
        inside.append(await groups.acount())
        await until(go)
        done.append((await groups.aexists(), thread.attempt)[1])

    bot.on_message(aanswer if is_async else answer)
    send(bot, 30)
    try:
        wait_until(lambda: len(inside) == 30 and not opened())
    finally:
        go.set()
    wait_until(lambda: len(done) == 30)
    assert done == [1] * 30 and 0 < opened.most <= 8


@pytest.mark.parametrize("kept", ["transaction", "cursor", "session"])
def test_one_that_is_in_use_is_never_closed(make_channel, store, opened, kept):
    bot, has_waited, same = make_channel(delivery="background"), threading.Event(), []

    @bot.on_message
    def answer(thread, message):
        connection = connections[store.using]
        with ExitStack() as stack:
            if thread.conversation != "c0":
                Group.objects.using(store.using).count()
            elif kept == "transaction":
                stack.enter_context(transaction.atomic(store.using))
            elif kept == "cursor":
                stack.enter_context(connection.cursor()).execute("SELECT 1")
            else:
                is_postgres = connection.vendor == "postgresql"
                with connection.cursor() as cursor:
                    cursor.execute("SET app.tenant = '1'" if is_postgres else "SET @tenant = 1")
            same.append(driver := connection.connection)
            assert has_waited.wait(60)
            same.append((thread.conversation, connection.connection is driver))

    send(bot, 20)
    try:
        wait_until(lambda: len(same) == 20 and opened() <= 1)
    finally:
        has_waited.set()
    wait_until(lambda: len(same) == 40 and not opened())
    assert [key for key, is_same in same[20:] if is_same] == ["c0"]


def test_async_turns_iterate_side_by_side(make_channel, store):
    bot, found = make_channel(delivery="background"), []
    ids = [Rows(store).add() for _ in range(3)]

    @bot.on_message
    async def answer(thread, message):
        rows = Group.objects.using(store.using).filter(pk__in=ids).order_by("pk")
        own = [await asyncio.sleep(0.05, row.pk) async for row in rows.aiterator(chunk_size=1)]
        found.append((own, thread.attempt))

    send(bot, 12)
    wait_until(lambda: len(found) == 12)
    assert found == [(ids, 1)] * 12

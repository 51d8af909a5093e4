"""The connections that handlers open through the ORM."""

import asyncio
import threading
from contextlib import ExitStack
from itertools import product

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth.models import Group
from django.db import OperationalError, connections, transaction
from django.db.backends.signals import connection_created
from django.utils import timezone, translation

from chat_state import Retry
from chat_state.runtime.engine.admission import Admission
from chat_state.testing.helpers import wait_until
from tests.crowds.test_async_turns import send, until
from tests.reruns.flaky import Rows
from tests.support.events import mention

pytestmark = pytest.mark.backends("postgres", "mariadb")


@pytest.fixture
def opened(store):
    """Gives how many handlers' connections are open. ``most`` is the peak."""
    drivers, main = set(), threading.current_thread()

    def count():
        return sum(each.open if hasattr(each, "open") else not each.closed for each in [*drivers])

    def note(connection, **_):
        if connection.alias == store.using and threading.current_thread() is not main:
            drivers.add(connection.connection)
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
            same.append((thread.conversation, driver and connection.connection is driver))

    send(bot, 20)
    try:
        wait_until(lambda: len(same) == 20 and opened() <= 1)
    finally:
        has_waited.set()
    wait_until(lambda: len(same) == 40 and not opened())
    assert [key for key, is_same in same[20:] if is_same] == ["c0"]


def test_iterators_go_on_while_more_turns_wait_than_there_are_threads(
    make_channel, store, opened, settings
):
    settings.CHAT_STATE_THREADS = {"handler": 4}
    bot, found = make_channel(delivery="background"), []
    ids = [Rows(store).add() for _ in range(3)]

    @bot.on_message
    async def answer(thread, message):
        rows = Group.objects.using(store.using).filter(pk__in=ids).order_by("pk")
        own = [await asyncio.sleep(0.05, row.pk) async for row in rows.aiterator(chunk_size=1)]
        found.append((own, thread.attempt))

    send(bot, 60)
    wait_until(lambda: len(found) == 60)
    assert found == [(ids, 1)] * 60 and opened.most <= 8


def test_an_iterator_that_is_left_half_read_holds_none(make_channel, store, opened):
    bot, left, go = make_channel(delivery="background"), [], threading.Event()
    ids = [Rows(store).add() for _ in range(3)]

    @bot.on_message
    async def answer(thread, message):
        rows = Group.objects.using(store.using).filter(pk__in=ids).iterator(chunk_size=1)
        left.append(await sync_to_async(next)(rows))
        del rows
        await until(go)

    send(bot, 10)
    try:
        wait_until(lambda: len(left) == 10 and not opened())
    finally:
        go.set()


def set_marker(alias):
    with connections[alias].cursor() as cursor:
        is_postgres = connections[alias].vendor == "postgresql"
        cursor.execute("SET app.marker = 'set'" if is_postgres else "SET @marker = 'set'")


def marker(alias):
    with connections[alias].cursor() as cursor:
        is_postgres = connections[alias].vendor == "postgresql"
        cursor.execute(f"SELECT {POSTGRES_MARKER if is_postgres else '@marker'}")
        return cursor.fetchone()[0] or None  # PostgreSQL resets a custom setting to "".


POSTGRES_MARKER = "current_setting('app.marker', true)"


def test_a_stopped_handler_keeps_its_session_to_its_end_and_no_longer(
    make_channel, store, opened, settings
):
    settings.CHAT_STATE_MAX_CONNECTIONS = 1
    bot, seen = make_channel(delivery="background"), []

    @bot.on_message
    async def answer(thread, message):
        seen.append(await sync_to_async(marker)(store.using))
        await sync_to_async(set_marker)(store.using)
        try:
            seen.append("waits")
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.1)
            seen.append(await sync_to_async(marker)(store.using))

    for number in range(2):
        bot.dispatch(mention(str(number)))
        wait_until(lambda number=number: seen.count("waits") > number)
        assert bot.cancel("c") == 1
    wait_until(lambda: len(seen) == 6 and not opened())
    assert seen == [None, "waits", "set"] * 2


@pytest.mark.backends("postgres")
def test_the_limit_is_hard_and_a_long_wait_is_logged_and_holds_up_no_other_call(
    make_channel, store, opened, settings, caplog
):
    settings.CHAT_STATE_MAX_CONNECTIONS, settings.CHAT_STATE_THREADS = 2, {"handler": 2}
    bot, inside, done, go = make_channel(delivery="background"), [], [], threading.Event()

    @bot.on_message
    async def answer(thread, message):
        if message.text != "no database":
            inside.append(await sync_to_async(set_marker)(store.using))
            await until(go)
        await sync_to_async(done.append)(message.text)

    send(bot, 5)
    try:
        wait_until(lambda: "CHAT_STATE_MAX_CONNECTIONS" in caplog.text)
        bot.dispatch(mention("no database"))
        assert (wait_until(lambda: done), len(inside)) == (["no database"], 2)
    finally:
        go.set()
    wait_until(lambda: len(done) == 6)
    assert opened.most == 2


@pytest.mark.backends("postgres")
def test_a_wait_ends_with_the_turns_time(make_channel, store, settings, gate):
    settings.CHAT_STATE_MAX_CONNECTIONS = 1
    holder, errors = make_channel("holder", delivery="background"), []
    bot = make_channel(delivery="background", turn_timeout=0.3)
    holder.on_message(
        lambda thread, message: (set_marker(store.using), errors.append(0), gate.wait())
    )

    @bot.on_message
    def answer(thread, message):
        with pytest.raises(OperationalError, match="CHAT_STATE_MAX_CONNECTIONS") as raised:
            marker(store.using)
        errors.append(raised)

    holder.dispatch(mention()), wait_until(lambda: errors), bot.dispatch(mention())
    wait_until(lambda: len(errors) == 2)
    gate.open()


@pytest.mark.backends("postgres")
def test_an_idle_connection_that_the_server_has_closed_is_not_lent(make_channel, store):
    bot, groups = make_channel(retry=Retry(attempts=1)), Group.objects.using(store.using)
    bot.on_message(lambda thread, message: groups.filter(name="about to be cut").exists())
    asyncio.run(bot.adispatch(mention("a")))
    with connections[store.using].cursor() as cursor:
        cursor.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE query LIKE '%about to be cut%' AND pid <> pg_backend_pid()"
        )
    assert asyncio.run(bot.adispatch(mention("b"))) == "handled"


def run_by(entry, bot):
    if entry == "resume":
        Admission(bot.setup, mention()).admit()
        assert bot.resume() == 1
    elif entry == "adispatch":
        asyncio.run(bot.adispatch(mention()))
    elif entry == "async view":
        async_to_sync(bot.adispatch)(mention())
    else:
        bot.dispatch(mention())


ENTRIES = ["dispatch", "adispatch", "async view", "resume", "background"]


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize(
    ("entry", "style"),
    [*product(ENTRIES, ["async", "async_to_sync"]), ("background", "asyncio.run")],
)
def test_all_of_a_turns_code_has_the_same_objects_one_at_a_time(make_channel, entry, style):
    bot = make_channel(delivery="background" if entry == "background" else "inline")
    seen, inside, barrier, done = [], [], threading.Barrier(2, timeout=30), threading.Event()

    def look():
        own = connections["default"]
        inside.append(1)
        threading.Event().wait(0.01)
        locale = translation.get_language(), timezone.get_current_timezone_name()
        seen.append((own, *locale, len(inside)))
        inside.pop()

    async def aanswer(thread, message):
        translation.activate("de"), timezone.activate("Asia/Tokyo")
        steps = [thread.aonce(str(number), look) for number in range(3)]
        await asyncio.gather(*steps, *(sync_to_async(look)() for _ in range(3)))
        # These two use only the store, and so run side by side.
        meet = lambda: (thread.state(), barrier.wait())  # noqa: E731
        await asyncio.gather(thread.aonce("a", meet), thread.aonce("b", meet))
        # In the caller's own thread, async_to_sync is as in any view: its loop has other objects.
        if (entry, style) != ("dispatch", "async_to_sync"):
            assert connections["default"] is seen[0][0]
        done.set()

    def answer(thread, message):
        with translation.override("de"), timezone.override("Asia/Tokyo"):
            look()
            run = async_to_sync(aanswer) if style == "async_to_sync" else None
            run(thread, message) if run else asyncio.run(aanswer(thread, message))

    bot.on_message(aanswer if style == "async" else answer)
    with translation.override(None), timezone.override(None):
        run_by(entry, bot)
    assert done.wait(30)
    assert set(seen) == {(seen[0][0], "de", "Asia/Tokyo", 1)}
    assert (seen[0][0] is connections["default"]) == (entry == "dispatch")


@pytest.mark.backends("memory")
def test_a_sync_handler_under_adispatch_has_its_callers_language(make_channel):
    bot, seen = make_channel(), []
    bot.on_message(lambda thread, message: seen.append(translation.get_language()))

    async def view():
        with translation.override("de"):
            await bot.adispatch(mention())

    asyncio.run(view())
    assert seen == ["de"]

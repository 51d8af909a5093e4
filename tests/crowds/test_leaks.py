"""Ways in which one turn's session, or its connections, could reach another turn or a request."""

import asyncio
import threading
from contextvars import ContextVar

import pytest
from asgiref.sync import sync_to_async
from django.contrib.auth.models import Group
from django.db import OperationalError, connections, transaction
from django.db.backends.signals import connection_created

from chat_state.exceptions import LeaseLost
from chat_state.process.server_connections import ServerConnections
from chat_state.process.threads import per_process
from chat_state.testing.helpers import wait_until
from tests.crowds.test_connections import marker, set_marker
from tests.support.events import mention

pytestmark = pytest.mark.backends("postgres", "mariadb")
SET = {"postgres": "SET app.marker = 'a'", "mariadb": "SET @marker = 'a'"}


def marker_after(make_channel, store, work):
    """What a turn finds in its session after another has done this."""
    bot, seen = make_channel(delivery="background"), []
    bot.on_message(lambda _, event: seen.append(marker(store.using) if seen else work()))
    for count, key in enumerate("ab", 1):
        bot.dispatch(mention(conversation=key))
        wait_until(lambda: len(seen) == count)  # noqa: B023
    return seen[1]


def test_what_a_receiver_sets_for_one_turn(make_channel, store, backend):
    tenant = ContextVar("tenant", default=None)

    def select(connection, **_):
        if connection.alias == store.using and tenant.get():
            with connection.cursor() as cursor:
                cursor.execute(SET[backend])

    def work():
        tenant.set("a")
        Group.objects.using(store.using).count()

    connection_created.connect(select)
    try:
        assert not marker_after(make_channel, store, work)
    finally:
        connection_created.disconnect(select)


def test_what_is_set_on_the_drivers_own_cursor(make_channel, store, backend):
    def work():
        with transaction.atomic(store.using), connections[store.using].connection.cursor() as raw:
            raw.execute(SET[backend])

    assert not marker_after(make_channel, store, work)


def test_threads_of_the_callers_own_loop_are_part_of_the_turn(make_channel, store):
    bot, seen = make_channel(), []

    def look():
        return getattr(connections[store.using], "tenant", None)

    @bot.on_message
    async def answer(thread, message):
        connections[store.using].tenant = "a"
        seen.extend([await sync_to_async(look, thread_sensitive=False)()])
        seen.extend([await asyncio.to_thread(look)])

    async def server():
        await bot.adispatch(mention())
        seen.append(await asyncio.to_thread(look))

    asyncio.run(server())
    assert seen == ["a", "a", None]


def test_dispatch_waits_for_a_stopped_handler_that_has_its_connections(make_channel, store):
    bot, ended = make_channel(), []

    @bot.on_message
    async def answer(thread, message):
        try:
            await bot.acancel("c")
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            ended.append(await Group.objects.using(store.using).filter(name="none").acount())

    with pytest.raises(LeaseLost):
        bot.dispatch(mention())
    assert ended == [0]


def test_a_thread_that_outlives_an_inline_turn_gets_connections_of_its_own(
    make_channel, store, gate
):
    outer, inner, found = make_channel("outer"), make_channel("inner"), []

    @inner.on_message
    async def count(thread, message):
        found.append(await Group.objects.using(store.using).filter(name="none").acount())

    def work():
        outer.cancel("c"), gate.wait()
        try:
            found.append(inner.dispatch(mention()))
        except Exception as error:
            found.extend([None, error])

    @outer.on_message
    async def answer(thread, message):
        await asyncio.to_thread(work)

    with pytest.raises(LeaseLost):
        outer.dispatch(mention())
    gate.open(), wait_until(lambda: found[1:])
    assert found == [0, "handled"]


def test_turns_that_wait_for_their_own_nested_turns_fail_at_once(make_channel, store, settings):
    settings.CHAT_STATE_MAX_CONNECTIONS = 1
    outer, inner = make_channel("outer"), make_channel("inner")

    @inner.on_message
    async def count(thread, message):
        await Group.objects.using(store.using).acount()

    @outer.on_message
    async def answer(thread, message):
        await sync_to_async(set_marker)(store.using)
        await inner.adispatch(mention())

    with pytest.raises(OperationalError, match="wait for turns that they have dispatched"):
        asyncio.run(outer.adispatch(mention()))


def test_a_query_that_waits_for_a_connection_ends_with_a_stop(make_channel, store, settings, gate):
    settings.CHAT_STATE_MAX_CONNECTIONS = 1
    holder, bot = (make_channel(name, delivery="background") for name in ("holder", "bot"))
    groups, holding, errors = Group.objects.using(store.using), threading.Event(), []
    holder.on_message(lambda *_: (set_marker(store.using), holding.set(), gate.wait()))

    @bot.on_message
    def answer(thread, message):
        try:
            groups.create(name="too late")
        except LeaseLost as error:
            errors.append(error)

    holder.dispatch(mention()), holding.wait(30), bot.dispatch(mention())
    servers = per_process(connections, store.using, lambda: ServerConnections(store.using))
    wait_until(lambda: servers._waiting)
    assert bot.cancel("c") == 1
    gate.open()
    wait_until(lambda: errors)
    assert not groups.filter(name="too late").exists()


@pytest.mark.backends("memory")
def test_a_timer_knows_the_tenant_of_the_turn_that_set_it(make_channel):
    bot, seen = make_channel(identify_tenant=lambda event: "acme"), []
    bot.on_message(lambda thread, message: thread.schedule("ring", after=0))
    bot.on_timer("ring")(lambda thread, timer: seen.append(thread.tenant))
    bot.dispatch(mention()), bot.resume()
    assert (seen, bot.thread("c").tenant) == (["acme"], None)

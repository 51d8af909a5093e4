"""A server of the test's own crashes under load, and comes back."""

import sqlite3
from contextlib import ExitStack, closing, suppress
from itertools import count

import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connections
from django.test import override_settings

from chat_state import stores
from chat_state.exceptions import StoreUnavailable
from chat_state.testing.helpers import wait_until
from example_project.environment import database_from_url
from tests.support import backends
from tests.support.events import mention
from tests.support.sites import need


@pytest.fixture
def server(backend):
    with need(backends.SERVERS[backend])() as started:
        yield started


@pytest.fixture
def own_store(backend, server):
    with ExitStack() as stack:
        if backend == "redis":
            caches = settings.CACHES | {"own": backends.redis_cache(server.url)}
            stack.enter_context(override_settings(CACHES=caches))
            yield stores.RedisStore(cache_alias="own")
            return
        alias = f"own{server.port}"  # Our threads keep their connections by alias.
        defaults = connections.settings[backend] | {"OPTIONS": {}}
        connections.settings[alias] = defaults | database_from_url(server.url)
        stack.callback(connections.settings.pop, alias)
        stack.callback(connections.__delitem__, alias)
        stack.callback(connections.close_all)
        call_command("migrate", "chat_state", database=alias, verbosity=0)
        yield stores.DatabaseStore(using=alias)


@pytest.mark.backends("postgres", "mariadb", "redis")
def test_a_crash_under_load_loses_nothing(make_channel, server, own_store, children, tape):
    channel = make_channel(adapter=own_store, concurrency="serial", lock_ttl=1)

    @channel.on_message
    def answer(thread, message):
        thread.update_state(lambda seen: [*(seen or []), message.text])

    def send(name):
        """As a platform does: again and again, until it is accepted."""
        for number in count():
            event = mention(f"{name}{number}", conversation=name)
            tape.add("accepted", name, wait_until(lambda e=event: accepted(e), 90))
            if tape.read("stop"):
                return [f"{name}{each}" for each in range(number + 1)]
        return None

    def accepted(event):
        try:
            return channel.dispatch(event)
        except StoreUnavailable:
            tape.add("unavailable")
            return None

    senders = {name: children.fork(lambda name=name: send(name)) for name in "abc"}
    tape.wait_for("accepted", 30)
    assert own_store.set_if_absent("k", 1)
    server.stop()
    for call in (own_store.get, own_store.is_subscribed, lambda k: own_store.set_if_absent(k, 1)):
        with pytest.raises(StoreUnavailable):
            call("k")
    tape.wait_for("unavailable", 3)
    server.start()
    tape.wait_for("accepted", len(tape.read("accepted")) + 30)
    tape.add("stop")
    sent = {name: sender.result() for name, sender in senders.items()}

    def all_ran():
        with suppress(StoreUnavailable):
            channel.resume()
            return {name: channel.thread(name).state() for name in sent} == sent

    wait_until(all_ran)
    assert (channel.failed(), own_store.get("k")) == ([], 1)


@pytest.mark.backends("sqlite")
def test_sqlite_held_by_another_writer_is_unavailable_and_then_recovers(make_channel, monkeypatch):
    channel, settings_dict = make_channel(), connections["default"].settings_dict
    channel.on_message(lambda thread, message: None)
    monkeypatch.setitem(settings_dict, "OPTIONS", {"timeout": 0.05})
    with closing(sqlite3.connect(settings_dict["NAME"], isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(StoreUnavailable, match="locked"):
            channel.dispatch(mention())
    assert channel.dispatch(mention()) == "handled"

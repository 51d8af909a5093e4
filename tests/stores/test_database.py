"""DatabaseStore among the caller's transactions, routers and time zones."""

import asyncio
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import IntegrityError, connections, transaction
from django.db.models.signals import pre_delete
from django.test import SimpleTestCase, override_settings

from chat_state import TranscriptsConfig, models
from chat_state.exceptions import StoreUnavailable
from chat_state.stores import DatabaseStore
from chat_state.stores.database.side_connections import MAX_CONNECTIONS
from chat_state.testing.helpers import outlast, wait_until
from tests.support.backends import DATABASES
from tests.support.events import mention

pytestmark = pytest.mark.backends(*DATABASES)
SERVERS = pytest.mark.backends("postgres", "mariadb")


def elsewhere(call):
    def run():
        try:
            return call()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


@SERVERS
def test_a_write_in_a_transaction_is_visible_at_once_and_survives_rollback(store):
    with transaction.atomic(store.using):
        assert store.acquire_lock("k", owner="me", ttl=600)
        async_to_sync(store.aset)("k", 1)
        assert elsewhere(lambda: store.acquire_lock("k", owner="rival", ttl=600)) is False
        transaction.set_rollback(True, store.using)
    assert store.get("k") == 1
    assert store.release_lock("k", owner="me")


@SERVERS
def test_so_does_one_with_autocommit_off(store):
    transaction.set_autocommit(False, store.using)
    store.set("k", 1)
    transaction.rollback(store.using)
    transaction.set_autocommit(True, store.using)
    assert store.get("k") == 1


@pytest.mark.backends("sqlite")
def test_on_sqlite_a_write_joins_the_transaction(store):
    with transaction.atomic():
        store.set("k", 1)
        async_to_sync(store.aset)("async", 1)
        transaction.set_rollback(True)
    assert (store.get("k"), store.get("async")) == (None, None)


def test_the_clock_moves_inside_a_transaction(store):
    with transaction.atomic(store.using):
        store.set("k", 1, 0.05)
        assert wait_until(lambda: store.get("k") is None)


@pytest.mark.parametrize("use_tz", [True, False])
def test_the_clock_is_utc(store, use_tz):
    with override_settings(USE_TZ=use_tz, TIME_ZONE="Asia/Tokyo"):
        store.set("live", 1, 600)
        store.set("brief", 1, 0.01)
        outlast(store)
        assert (store.get("live"), store.get("brief")) == (1, None)
        row = models.CacheEntry.objects.using(store.using).get(prefix=store.key_prefix, key="live")
        assert row.expires_at.timestamp() == pytest.approx(time.time() + 600, abs=300)


class Router:
    def __init__(self, primary):
        self.primary = primary

    def db_for_write(self, model, **hints):
        return self.primary if model._meta.app_label == "chat_state" else None

    def db_for_read(self, model, **hints):
        return "a replica that must not be asked" if self.db_for_write(model) else None


@SERVERS
def test_a_router_chooses_the_database_for_reads_too(store, make_channel):
    with override_settings(DATABASE_ROUTERS=[Router(store.using)]):
        channel = make_channel(adapter=DatabaseStore(key_prefix=store.key_prefix))
        channel.on_message(lambda thread, message: thread.set_state(message.text))
        assert channel.dispatch(mention("routed")) == "handled"
        assert asyncio.run(channel.thread("c").astate()) == "routed"
    states = models.ThreadState.objects.filter(prefix=store.key_prefix)
    assert (states.using(store.using).count(), states.using("default").count()) == (1, 0)


def test_missing_tables_say_to_migrate(store):
    with connections[store.using].cursor() as cursor:
        cursor.execute("ALTER TABLE chat_state_cacheentry RENAME TO hidden")
        try:
            with pytest.raises(StoreUnavailable, match=r"manage\.py migrate"):
                store.get("k")
        finally:
            connections[store.using].cursor().execute(
                "ALTER TABLE hidden RENAME TO chat_state_cacheentry"
            )


def test_a_delete_receiver_of_the_projects_cannot_split_our_statements(store):
    deleted = []

    def receiver(**kwargs):
        deleted.append(kwargs)

    pre_delete.connect(receiver)
    store.acquire_lock("k", owner="me", ttl=600)
    assert store.release_lock("k", owner="me")
    pre_delete.disconnect(receiver)
    assert deleted == []


def test_trimmed_items_really_go(store, children):
    children.race(8, lambda n, _: [store.list_append("k", n, max_len=2) for _ in range(20)])
    items = models.SequenceItem.objects.using(store.using)
    items = items.filter(sequence__prefix=store.key_prefix)
    assert items.count() == 2
    head = items[0].sequence_id
    store.list_delete("k")
    assert not models.SequenceItem.objects.using(store.using).filter(sequence_id=head).exists()


@SERVERS
def test_our_own_connections_close_when_idle(store):
    count = {
        "postgresql": "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
        "AND backend_type = 'client backend'",
        "mysql": "SELECT count(*) FROM information_schema.processlist WHERE db = database()",
    }[connections[store.using].vendor]

    async def many():
        await asyncio.gather(*(store.aset(f"k{n}", n) for n in range(200)))

    asyncio.run(many())
    with connections[store.using].cursor() as cursor:

        def open_connections():
            cursor.execute(count)
            return cursor.fetchone()[0]

        assert open_connections() <= 1 + MAX_CONNECTIONS
        assert wait_until(lambda: open_connections() == 1)


def test_a_lasting_integrity_error_is_no_outage(store):
    with pytest.raises(IntegrityError):
        store.storage.backend.database.run(
            lambda c: models.Lock.objects.using(c.alias).create(id="no times")
        )


def test_an_async_test_that_may_not_use_the_database_cannot(store):
    asyncio.run(store.aset("leaves an idle connection", 1))

    class Theirs(SimpleTestCase):
        async def test_it(self):
            await store.aset("k", 1)

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(Theirs).run(result)
    assert "not allowed in SimpleTestCase" in result.failures[0][1]
    assert store.get("k") is None


@pytest.mark.parametrize(
    "setting",
    [
        {"TENANT_APPS": ["chat_state.apps.ChatStateConfig"]},
        {"TENANT_TYPES": {"public": {"APPS": []}, "shop": {"APPS": ["chat_state"]}}},
    ],
)
def test_a_schema_for_each_tenant_is_refused(store, setting):
    with override_settings(**setting):
        assert [error.id for error in store.check(deploy=False)] == ["chat_state.E007"]
        with pytest.raises(ImproperlyConfigured, match="SHARED_APPS"):
            store.get("k")


@pytest.mark.parametrize("form", ["json", "xml"])
def test_any_text_survives_dumpdata(store, make_channel, tmp_path, form):
    channel, odd = make_channel(transcripts=TranscriptsConfig()), "\0\ud800\ufdd00041"
    entries = models.TranscriptEntry.objects.using(store.using).filter(prefix=store.key_prefix)
    channel.thread(odd, user_id="u").transcript.append(odd)
    file, where = str(tmp_path / f"dump.{form}"), {"database": store.using, "verbosity": 0}
    only = {"format": form, "primary_keys": str(entries.get().pk)}
    call_command("dumpdata", "chat_state.TranscriptEntry", output=file, **only, **where)
    entries.delete()
    call_command("loaddata", file, **where)
    assert [(entry.text, entry.conversation) for entry in channel.transcripts.list("u")] == [
        (odd, odd)
    ]

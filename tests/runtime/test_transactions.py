"""Dispatch inside the caller's transaction, and inside a user's TestCase."""

import asyncio
import unittest

import pytest
from asgiref.sync import async_to_sync
from django.db import connections, transaction
from django.http import HttpResponse
from django.test import Client, TestCase, override_settings
from django.urls import path

from chat_state import models
from chat_state.runtime import registry
from chat_state.testing.helpers import outlast
from tests.support.backends import DATABASES, DURABLE, alias_of
from tests.support.events import mention


def webhook(request):
    outcome = registry.channels["bot"].dispatch(mention())
    if "crash" in request.GET:
        raise ZeroDivisionError
    return HttpResponse(outcome)


urlpatterns = [path("", webhook)]


@pytest.fixture
def using(backend):
    return alias_of(backend) if backend in DATABASES else "default"


@pytest.fixture
def bot(make_channel, using):
    channel = make_channel(concurrency="serial")
    channel.on_message(
        lambda thread, _: thread.set_state({"in_transaction": connections[using].in_atomic_block})
    )
    return channel


@pytest.fixture
def client(using, monkeypatch):
    for alias in {using, "default"}:
        monkeypatch.setitem(connections[alias].settings_dict, "ATOMIC_REQUESTS", True)
    with override_settings(ROOT_URLCONF=__name__, MIDDLEWARE=[]):
        yield Client(raise_request_exception=False)


@pytest.mark.backends(*DURABLE)
def test_under_atomic_requests_the_turn_runs_on_commit(bot, client):
    assert client.get("/").content == b"queued"
    assert bot.thread("c").state() == {"in_transaction": False}
    assert client.get("/").content == b"duplicate"


@pytest.mark.backends(*DURABLE)
def test_after_a_rollback_resume_finds_the_turn(bot, client, backend):
    assert client.get("/?crash").status_code == 500
    assert bot.thread("c").state() is None
    assert bot.resume() == (backend != "sqlite")


@pytest.mark.backends(*DURABLE)
def test_adispatch_sees_the_transaction_of_the_thread_that_waits_for_it(bot, using):
    with transaction.atomic(using):
        assert async_to_sync(bot.adispatch)(mention()) == "queued"
        assert bot.thread("c").state() is None
    assert bot.thread("c").state() == {"in_transaction": False}


@pytest.mark.backends("sqlite")
def test_atomic_requests_on_sqlite_do_not_find_the_database_locked(bot, children):
    def send(number, barrier):
        barrier.wait()
        for item in range(10):
            with transaction.atomic():
                assert bot.dispatch(mention(f"{number}:{item}")) == "queued"

    children.race(4, send)
    assert bot.resume() == 0


@pytest.mark.backends(*DATABASES)
def test_a_users_test_case(make_channel, store, using):
    channel = make_channel(concurrency="serial", lock_ttl=0.05)

    @channel.on_message
    def slow(thread, message):
        with store.lock("k", ttl=0.05):
            outlast(store, 0.1)
        thread.update_state(lambda count: (count or 0) + 1)

    @channel.on_mention
    async def answer(thread, message):
        await thread.asubscribe()

    class Theirs(TestCase):
        databases = {using, "default"}

        def test_sync(self):
            assert channel.dispatch(mention()) == "handled"
            assert channel.dispatch(mention("b", is_mention=False)) == "handled"
            assert channel.thread("c").state() == 1

        async def test_async(self):
            assert await channel.adispatch(mention()) == "handled"
            assert await channel.adispatch(mention("b", is_mention=False)) == "handled"
            assert await channel.thread("c").astate() == 1

        def test_with_a_loop_of_its_own(self):
            assert asyncio.run(channel.adispatch(mention())) == "handled"
            assert channel.thread("c").is_subscribed()

        def test_on_commit(self):
            with (
                self.captureOnCommitCallbacks(using=using, execute=True),
                transaction.atomic(using),
            ):
                assert channel.dispatch(mention()) == "queued"
            assert channel.thread("c").is_subscribed()

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(Theirs).run(result)
    assert (result.testsRun, result.errors + result.failures) == (4, [])
    for model in (models.FinishedEvent, models.Subscription, models.ThreadState):
        assert not model.objects.using(using).filter(prefix=store.key_prefix).exists()

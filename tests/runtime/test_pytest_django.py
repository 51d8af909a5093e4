"""What docs/testing.md says of pytest-django's fixtures."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connections, transaction

from chat_state import TranscriptsConfig, models
from chat_state.exceptions import InvalidValue
from tests.reruns.flaky import Rows
from tests.support.backends import DATABASES
from tests.support.events import mention, texts

pytestmark = pytest.mark.backends(*DATABASES)
PREFIX = "the same in each test"
in_a_transaction = pytest.mark.django_db(databases="__all__")


@pytest.fixture
def store(make_store):
    """So that a row which outlived its test would make the next one's event a duplicate."""
    return make_store(PREFIX)


@pytest.fixture
def bot(make_channel, store):
    channel = make_channel(concurrency="serial", transcripts=TranscriptsConfig())

    @channel.on_mention
    def answer(thread, message):
        thread.subscribe()
        thread.once("row", Rows(store).add, atomic=True)
        thread.transcript.append(thread.once("draft", lambda: "sync"))

    @channel.on_message
    async def follow(thread, message):
        await thread.aonce("row", Rows(store).add, atomic=True)
        await thread.transcript.aappend(await thread.aonce("draft", lambda: "async"))

    return channel


EVENTS = [mention("a"), mention("b", is_mention=False), mention("a")]
OUTCOMES, HISTORY = ["handled", "handled", "duplicate"], ["a", "sync", "b", "async"]


@in_a_transaction
def test_sync(bot, store):
    assert [bot.dispatch(event) for event in EVENTS] == OUTCOMES
    assert (texts(bot.transcripts.list("web:U1")), Rows(store).names()) == (HISTORY, ["row"] * 2)


@in_a_transaction
@pytest.mark.asyncio
async def test_async(bot):
    assert [await bot.adispatch(event) for event in EVENTS] == OUTCOMES
    assert texts(await bot.transcripts.alist("web:U1")) == HISTORY


@in_a_transaction
def test_with_a_loop_of_its_own(bot, store):
    assert [asyncio.run(bot.adispatch(event)) for event in EVENTS] == OUTCOMES
    assert Rows(store).names() == ["row"] * 2


@in_a_transaction
def test_the_handlers_own_transaction_still_shows(make_channel, store):
    channel = make_channel()
    channel.on_message(transaction.atomic(store.using)(lambda t, m: t.once("row", int)))
    with pytest.raises(InvalidValue, match="atomic=True"):
        channel.dispatch(mention())


def test_nothing_is_left(store):
    for model in (models.FinishedEvent, models.Turn, models.TranscriptEntry):
        assert not model.objects.using(store.using).filter(prefix=PREFIX).exists()
    assert Rows(store).names() == []


@pytest.mark.backends("sqlite")
def test_commit_hooks_and_other_threads_need_transactional_db(transactional_db, bot):
    def elsewhere():
        try:
            return bot.dispatch(EVENTS[0])
        finally:
            connections.close_all()

    with transaction.atomic():
        assert bot.dispatch(EVENTS[0]) == "queued"
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(elsewhere).result() == "duplicate"
    assert texts(bot.transcripts.list("web:U1")) == HISTORY[:2]

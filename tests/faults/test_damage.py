"""One missing or damaged record stops no other conversation, sweep or report."""

import io
from contextlib import suppress
from unittest.mock import patch

import pytest
from django.core.management import CommandError, call_command
from django.db import connections, transaction

from chat_state import Notice, TranscriptsConfig, models
from chat_state.runtime.engine import recovery, relay
from chat_state.runtime.engine.admission import Admission
from chat_state.runtime.upkeep.sweeps import sweep
from chat_state.stores.backend import Put
from chat_state.stores.defaults.journal import _key
from chat_state.stores.ids import digest
from chat_state.stores.kinds import SLOTS
from chat_state.stores.records import EntryQuery
from chat_state.testing.helpers import outlast
from tests.support.backends import DATABASES
from tests.support.events import click, mention, texts


class Vandal:
    """Damages records behind the store's back."""

    def __init__(self, backend, store):
        self.backend, self.store = backend, store
        if backend == "redis":
            from django_redis import get_redis_connection

            self.redis, self.prefix = get_redis_connection("chat_state"), f"{store.key_prefix}:"

    def rows(self, model, **which):
        return model.objects.using(self.store.using).filter(**which)

    def turn(self, turn_id, how):
        if self.backend in DATABASES and how == "missing":
            self.rows(models.TurnStep, turn_id=turn_id).delete()
            self.rows(models.Turn, id=turn_id).delete()
        elif self.backend in DATABASES:
            self.rows(models.Turn, id=turn_id).update(payload="{" if how == "payload" else "[]")
        elif self.backend == "redis":
            key = f"{self.prefix}turns:{turn_id}"
            self.redis.delete(key) if how == "missing" else self.redis.hset(key, how, b"{\xff\n")
        elif how == "missing":
            self.store.delete(_key(("turns", turn_id)))
        else:
            stored = self.store.get(key := _key(("turns", turn_id)))["value"]
            self.store.set(key, {"value": stored | {"payload": "{"} if how == "payload" else "{"})

    def head(self, conversation):
        if self.backend in DATABASES:
            self.rows(models.Conversation, id=conversation.id).delete()
        elif self.backend == "redis":
            self.redis.hset(f"{self.prefix}head:{conversation.id}", "record", "{")
        else:
            self.store.set(_key(("head", conversation.id)), 5)


@pytest.fixture
def vandal(backend, store):
    return Vandal(backend, store)


@pytest.fixture
def make_bot(make_channel):
    def make(**options):
        channel = make_channel(concurrency="serial", transcripts=TranscriptsConfig(), **options)

        @channel.on_message
        def answer(thread, message):
            assert message.text != "fails"
            thread.update_state(lambda seen: [*(seen or []), message.text])

        return channel

    return make


def record(bot, text, **fields):
    admission = Admission(bot.setup, mention(text, **fields))
    admission.admit()
    return admission.turn_id


def all_reports_work(bot):
    with suppress(CommandError):  # Its exit code says that turns are stalled.
        call_command("chat_state_status", stdout=(out := io.StringIO()))
    assert "bot: " in out.getvalue()
    assert bot.export_user("web:U1")["user_id"]
    sweep(bot.store, "cleanup_expired")
    return bot.failed()


@pytest.mark.parametrize("how", ["missing", "record", "payload"])
def test_a_waiting_turn(make_bot, vandal, caplog, how):
    bot = make_bot()
    vandal.turn(record(bot, "damaged"), how)
    record(bot, "behind it")
    record(bot, "elsewhere", conversation="other")
    all_reports_work(bot)
    bot.resume()
    assert bot.dispatch(mention("later")) == "handled"
    assert bot.thread("c").state()[-2:] == ["behind it", "later"]
    assert bot.thread("other").state() == ["elsewhere"]
    assert "passed over" in caplog.text
    for failed in all_reports_work(bot):
        assert ("missing or damaged" in failed.error, bot.discard(failed.turn_id)) == (True, True)
    assert list(bot.store.storage.turns.busy(bot.scope)) == bot.failed() == []


@pytest.mark.parametrize("how", ["missing", "record", "payload"])
def test_a_failed_turn(make_bot, store, vandal, how):
    for conversation, retention in (("a", 0.05), ("b", 0.05), ("kept", None)):
        with pytest.raises(AssertionError):
            (bot := make_bot(failed_retention=retention)).dispatch(
                mention("fails", conversation=conversation)
            )
    [damaged] = (t for t in store.storage.turns.failed(bot.scope) if t.conversation.key == "a")
    vandal.turn(damaged.id, how)
    outlast(store)
    assert [turn.conversation for turn in all_reports_work(bot)] == ["kept"]
    assert store.cleanup_expired()["turns"] == 0


@pytest.mark.parametrize("how", ["missing", "record", "payload"])
def test_a_failed_turn_from_before_its_retention(make_bot, store, vandal, how):
    bot = make_bot()
    for conversation in "ab":
        with pytest.raises(AssertionError):
            bot.dispatch(mention("fails", conversation=conversation))
    vandal.turn(bot.failed()[0].turn_id, how)
    outlast(store)
    assert all_reports_work(make_bot(failed_retention=0.05)) == []


def test_a_head(make_bot, vandal):
    bot = make_bot()
    for text in "ab":
        record(bot, text)
    vandal.head(bot.scope.conversation("c"))
    assert (bot.dispatch(mention("c")), bot.thread("c").state()) == ("handled", [*"abc"])


def test_the_head_of_a_chat_that_staff_have(make_bot, vandal):
    bot = make_bot()
    bot.take_over("c", "dana")
    for text in "abc":
        record(bot, text)
    vandal.head(bot.scope.conversation("c"))
    with patch.object(recovery, "proceed_all"):  # As when another process is to run them.
        bot.take_over("c", "dana")
    bot.dispatch(mention("d"))
    assert texts(bot.thread("c").transcript.last(9, everyone=True)) == [*"abcd"]


@pytest.mark.backends("redis")
@pytest.mark.parametrize("damage", [None, "?", "[]"])
def test_a_transcript_entry(make_bot, store, vandal, damage):
    bot = make_bot()
    for text in "abcd":
        bot.dispatch(mention(text))
    [_, third, _, _] = store.storage.transcripts.find(EntryQuery(bot.scope, "web:U1"))
    key = f"{vandal.prefix}transcripts:{third.id}"
    vandal.redis.hset(key, "record", damage) if damage else vandal.redis.delete(key)
    assert texts(bot.transcripts.list("web:U1", limit=2)) == ["b", "d"]
    assert len(bot.export_user("web:U1")["transcripts"]) == 3
    bot.erase_user("web:U1")
    assert not vandal.redis.exists(key)


@pytest.mark.backends("redis", "sqlite")
def test_an_action(make_bot, backend, store, vandal):
    bot = make_bot()
    token = bot.thread("c", user_id="web:U1").callback("go", 1, allowed="anyone")
    [action] = store.storage.actions.of_user(bot.scope.user_ref("web:U1"))
    if backend == "redis":
        vandal.redis.hset(f"{vandal.prefix}actions:{action.id}", "record", "{")
    else:
        vandal.rows(models.Action, id=action.id).update(terms="{")
    assert (bot.dispatch(click(token)), all_reports_work(bot)) == ("expired", [])
    assert bot.erase_user("web:U1")["actions"] == 1


@pytest.mark.parametrize("holders", ["{", "[]", '{"a": 1}', '{"a": [1, null, 2]}'])
def test_a_tenants_slots(make_bot, store, caplog, holders):
    bot = make_bot(max_running_per_tenant=1)
    id_ = digest(bot.scope.id, "slots", bot.scope.user_ref("web:U1"))
    row = {"id": id_, "version": "v", "holders": holders}
    store.storage.backend.apply(Put(SLOTS, row, {"expires_at": 600.0}))
    record(bot, "runs")
    assert (bot.resume(), bot.thread("c").state()) == (1, ["runs"])
    assert "slots is damaged" in caplog.text


@pytest.mark.backends("sqlite")
def test_unreadable_items_of_the_outbox_hold_up_no_other(make_bot, store, vandal):
    bot, told = make_bot(), []
    bot.on_notice("done")(lambda thread, notice: told.append(notice.id))
    damaged = ["{", "[]", "{}", '{"chat_state:encrypted":"abc"}'] * 3
    items = [models.OutboxItem(scope=bot.scope.id, value=value) for value in damaged]
    vandal.rows(models.OutboxItem).bulk_create(items)
    with transaction.atomic(store.using):
        bot.dispatch(Notice(id="1", conversation="c", name="done"))
        connections[store.using].run_on_commit.clear()  # As if the process had died at the commit.
    assert relay.catch_up([bot.setup], limit=4) == 1
    assert (bot.resume(), told) == (1, ["1"])

"""The single-statement paths of PostgreSQL and Redis, and PostgreSQL's prepared plans."""

import re

import pytest
from django.db import connections
from django.test.utils import CaptureQueriesContext

from chat_state import TranscriptsConfig
from chat_state.exceptions import LeaseLost
from chat_state.runtime.upkeep import operations
from chat_state.stores import DatabaseStore
from tests.support.events import follow_up, mention, texts

pytestmark = pytest.mark.backends("postgres", "redis")


@pytest.fixture
def bot(make_channel):
    return make_channel(concurrency="serial", transcripts=TranscriptsConfig())


def test_times_are_the_stores_own(bot, store):
    def answer(thread, message):
        [turn] = store.storage.turns.find([thread.turn_id])
        assert before <= turn.queued_at + 1e-5 <= store.now() + 2e-5
        # A lease runs from its commit, which came between these two readings of the clock.
        assert before - 1e-3 <= turn.lease_until - 60 <= store.now() + 1e-3
        head = store.storage.turns.load(turn.conversation).head
        assert head.due_at == pytest.approx(turn.queued_at + 60, abs=1e-3)
        raise OSError

    bot.on_message(answer)
    before = store.now()
    with pytest.raises(OSError):
        bot.dispatch(mention())
    [failed] = store.storage.turns.failed(bot.scope)
    assert before - 1e-5 <= failed.queued_at < failed.failed_at <= store.now()
    assert texts(bot.transcripts.list("web:U1")) == ["hi"]


def test_an_idle_head_keeps_its_trail_and_its_expiry(bot, store):
    bot.on_message(lambda thread, message: None)
    bot.dispatch(mention("a", dedup_ttl=86400))
    before = store.storage.turns.load(conversation := bot.scope.conversation("c")).head
    bot.dispatch(mention("b"))
    after = store.storage.turns.load(conversation).head
    assert after.descends_from(before) and after.expires_at > before.expires_at - 1


def test_a_subscription_and_a_timer_are_not_assumed(bot):
    ran = []
    bot.on_message(lambda thread, message: ran.append(message.text))
    bot.on_timer("ring")(lambda thread, timer: ran.append("timer"))
    bot.dispatch(follow_up("unheard")), bot.thread("c").subscribe(), bot.dispatch(follow_up("a"))
    bot.thread("c").schedule("ring", after=0), bot.dispatch(mention("b"))
    assert ran == ["a", "timer", "b"]


@pytest.mark.parametrize("writer", ["nobody", "this process", "another"])
def test_the_first_read_of_the_state_is_the_present(bot, store, children, writer):
    bot.thread("c").set_state(expected := "old")
    seen = []

    @bot.on_message
    def answer(thread, message):
        if writer == "this process":
            bot.thread("c").set_state("new")
        elif writer == "another":
            children.fork(lambda: bot.thread("c").set_state("new")).result()
        seen.append(thread.state())

    bot.dispatch(mention())
    assert seen == [expected if writer == "nobody" else "new"]


def test_no_step_starts_once_its_lease_is_gone(bot, store):
    ran = []

    @bot.on_message
    def answer(thread, message):
        thread.set_state(1)
        [turn] = store.storage.turns.find([thread.turn_id])
        operations.release(store.storage.turns, turn.conversation, turn.id, turn.owner, None)
        thread.once("pay", lambda: ran.append(1))

    with pytest.raises(LeaseLost):
        bot.dispatch(mention())
    assert ran == []


@pytest.mark.backends("postgres")
def test_plans_are_kept_with_no_setting_left_behind_and_may_vanish(store, monkeypatch):
    monkeypatch.setattr("chat_state.stores.database.prepared._pooled", set())
    store.set("k", 1), store.get("k")
    with connections[store.using].cursor() as cursor:
        # The third makes each statement's settings.
        assert cursor.execute("SELECT count(*) FROM pg_prepared_statements").fetchone() == (3,)
        assert cursor.execute("SHOW enable_seqscan").fetchone() == ("on",)
        assert cursor.execute("SHOW lock_timeout").fetchone() == ("0",)
        cursor.execute("DEALLOCATE ALL")
    assert (store.get("k"), store.set_if_absent("k", 2)) == (1, False)


@pytest.mark.backends("postgres")
def test_every_kept_plan_is_served_by_an_index(bot, store):
    @bot.on_message
    def answer(thread, message):
        thread.subscribe(), thread.set_state(thread.state()), thread.once("step", list)
        thread.transcript.last(1), thread.transcript.last(1, True)
        thread.transcript.last(1, everyone=True), thread.schedule("ring", after=600)

    with CaptureQueriesContext(connection := connections[store.using]) as sent:
        bot.dispatch(mention("a")), bot.dispatch(mention("b")), store.list_range("k", -5)
    executions = {q["sql"].rpartition("; ")[2] for q in sent if "EXECUTE" in q["sql"]}
    with connection.cursor() as cursor:
        plans = str([cursor.execute(f"EXPLAIN {sql}").fetchall() for sql in executions])
    assert len(executions) > 10 and not re.search("Seq Scan|(?<!Incremental )Sort  |JIT", plans)


@pytest.mark.backends("postgres")
def test_with_prepare_off_nothing_is_sent_that_would_pin_a_session(make_channel, store):
    plain = DatabaseStore(using=store.using, key_prefix=store.key_prefix, prepare=False)
    bot = make_channel(adapter=plain, transcripts=TranscriptsConfig())
    bot.on_message(
        lambda thread, _: thread.set_state(thread.state() or thread.once("n", lambda: 1))
    )
    with CaptureQueriesContext(connections[store.using]) as sent:
        assert (bot.dispatch(mention()), bot.thread("c").state(), plain.get("k")) == (
            "handled",
            1,
            None,
        )
    assert not re.search(r"PREPARE|EXECUTE|set_config|\bSET (SESSION|LOCAL)", str(list(sent)))

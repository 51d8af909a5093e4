import threading
from contextlib import suppress
from uuid import uuid4

import pytest
from django.db import OperationalError, connections, transaction

from chat_state import Notice, Retry, TranscriptsConfig
from chat_state.exceptions import InvalidValue
from chat_state.models import OutboxItem
from chat_state.process.threads import helper_pool
from chat_state.runtime.upkeep.watcher import watcher
from chat_state.testing import advance
from chat_state.testing.helpers import outlast, wait_until
from tests.reruns.flaky import Flaky, fail_first
from tests.support.events import mention, texts
from tests.support.processes import die

databases = pytest.mark.backends("sqlite", "postgres", "mariadb")


def notice(id="n", **fields):
    return Notice(id=id, **{"conversation": "c", "name": "done", "data": id} | fields)


@pytest.fixture
def make_site(make_channel, tape):
    def make(**options):
        bot = make_channel(**{"concurrency": "serial"} | options)
        bot.on_notice("done")(lambda thread, notice: tape.add("told", notice.data))
        bot.on_timer("ring")(lambda thread, timer: tape.add("told", timer.data))
        return bot

    return make


@pytest.fixture
def told(tape):
    return lambda: [data for [data] in tape.read("told")]


def test_it_needs_no_subscription_and_is_deduplicated(make_site, told):
    bot = make_site()
    assert [bot.dispatch(notice()) for _ in range(2)] == ["handled", "duplicate"]
    assert told() == ["n"]


@pytest.mark.backends("memory")
@pytest.mark.parametrize("mode", ["drop", "interrupt"])
def test_it_is_never_dropped_or_interrupted(make_site, told, mode):
    bot, outcomes = make_site(concurrency=mode), []

    @bot.on_notice("first")
    def first(thread, _):
        outcomes.append(bot.dispatch(notice(actor="U1")))
        bot.dispatch(mention())
        outcomes.append(thread.cancelled)

    bot.on_message(lambda thread, message: None)
    assert bot.dispatch(notice("1", name="first", actor="U1")) == "handled"
    assert (outcomes, told()) == (["queued", False], ["n"])


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize(
    ("fields", "cause"), [({"name": "other"}, "on_notice"), ({"data": {1}}, "JSON")]
)
def test_a_wrong_one_is_refused_at_dispatch(make_site, store, fields, cause):
    with pytest.raises(InvalidValue, match=cause), transaction.atomic(store.using):
        make_site().dispatch(notice(**fields))


@pytest.mark.backends("postgres", "redis", "memory")
@pytest.mark.parametrize("actor", [None, "U1"])
def test_its_rerun_keeps_one_entry(make_bot, actor):
    bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(delay=0))

    @bot.on_notice("done")
    def tell(thread, notice):
        thread.transcript.append(f"attempt {thread.attempt}")
        fail_first(thread)

    bot.dispatch(notice(actor=actor))
    assert texts(bot.thread("c").transcript.last(9, everyone=True)) == ["attempt 2"]
    assert bot.erase_user("web:U1")["transcripts"] == bool(actor)


@pytest.mark.backends("sqlite", "postgres", "mariadb", "redis")
@pytest.mark.parametrize("delivery", ["inline", "background"])
def test_notices_and_timers_follow_the_transaction(make_site, store, told, delivery):
    bot, using = make_site(delivery=delivery, max_pending=1), store.storage.turns.using or "default"
    bot.thread("c").schedule("ring", "stays", after=60, key="stays")
    bot.thread("c").schedule("ring", "removed", after=60, key="removed")

    def both(name):
        assert bot.dispatch(notice(name)) == "queued"
        bot.thread("c").schedule("ring", f"timer {name}", after=30, key=name)

    with suppress(Flaky), transaction.atomic(using):
        both("rolled back")
        bot.thread("c").unschedule("ring", "stays")
        raise Flaky
    with transaction.atomic(using):
        both("a")
        with suppress(Flaky), transaction.atomic(using):
            both("savepoint")
            raise Flaky
        for name in "bca":
            bot.dispatch(notice(name))
        bot.thread("c").unschedule("ring", "removed")
        assert told() == []
    wait_until(lambda: len(told()) == 3 and not list(bot.setup.turns.busy(bot.scope)))
    advance(bot, 61)
    wait_until(lambda: len(told()) == 5)
    assert told() == ["a", "b", "c", "timer a", "stays"]


@databases
@pytest.mark.parametrize("delivery", ["inline", "background"])
def test_a_kill_just_after_the_commit_loses_nothing(make_site, store, children, told, delivery):
    bot = make_site(delivery=delivery)

    def work():
        watcher.start = lambda: None
        with transaction.atomic(store.using):
            transaction.on_commit(die, store.using)
            bot.dispatch(notice())
            bot.thread("c").schedule("ring", "timer", after=0)

    assert children.fork(work).was_killed() and told() == []
    bot.resume() if delivery == "inline" else watcher.start()
    wait_until(lambda: len(told()) == 2)
    assert told() == ["n", "timer"]
    assert not OutboxItem.objects.using(store.using).filter(scope=bot.scope.id)


@pytest.mark.backends("postgres", "mariadb")
@pytest.mark.parametrize("seconds", [0, pytest.param(60, marks=pytest.mark.volume)])
def test_the_conversation_goes_on_while_the_transaction_is_open(
    make_site, store, children, tape, told, seconds
):
    bot = make_site()
    bot.on_message(lambda thread, message: thread.schedule("ring", message.text, after=0))

    def work():
        with transaction.atomic(store.using):
            bot.dispatch(notice())
            bot.thread("c").schedule("ring", "timer", after=0)
            tape.add("open")
            tape.wait_for("commit", timeout=120)

    child = children.fork(work)
    tape.wait_for("open")
    said = [f"second {number}" for number in range(seconds + 1)]
    for count, text in enumerate(said, 1):
        assert (bot.dispatch(mention(text)), bot.resume(), told()) == ("handled", 0, said[:count])
        outlast(store, min(seconds, 1))
    tape.add("commit")
    child.result(), bot.resume()
    assert told() == [*said, "n", "timer"]


@pytest.mark.backends("postgres", "mariadb")
def test_rivals_apply_each_once_and_in_order(make_site, store, told):
    bot, is_over = make_site(delivery="background"), threading.Event()

    def resume():
        while not is_over.is_set():
            bot.resume()

    rival = helper_pool.submit(resume)
    try:
        with transaction.atomic(store.using):
            for number in range(20):
                bot.dispatch(notice(str(number)))
        wait_until(lambda: len(told()) >= 20)
    finally:
        is_over.set()
    rival.result()
    assert told() == [str(number) for number in range(20)]


@databases
@pytest.mark.parametrize("rival", ["applies it", "erases it"])
def test_an_item_that_a_rival_has_taken_is_not_applied_again(make_site, store, told, rival):
    bot = make_site(dedup_ttl=0.01)

    def interfere():
        bot.resume() if rival == "applies it" else bot.erase_user("web:U1")
        outlast(store, 0.02)

    with transaction.atomic(store.using):
        transaction.on_commit(interfere, store.using)
        bot.dispatch(Notice(id="n", conversation="c", name="done", actor="U1"))
    assert (len(told()), bot.resume()) == (rival == "applies it", 0)
    assert not OutboxItem.objects.using(store.using).filter(scope=bot.scope.id)


@pytest.fixture
def other_database(tmp_path):
    """The alias of one that has no tables."""
    alias, own = f"other{uuid4().hex}", {"NAME": str(tmp_path / "other"), "OPTIONS": {}}
    connections.settings[alias] = connections.settings["default"] | own
    yield alias
    connections[alias].close()
    del connections[alias], connections.settings[alias]


@pytest.mark.backends("redis", "postgres")
def test_a_database_without_the_outbox_holds_up_nothing_else(make_site, told, other_database):
    bot = make_site()
    with pytest.raises(OperationalError), transaction.atomic(other_database):
        bot.dispatch(notice())
    assert (bot.resume(), bot.erase_user("web:U1")["turns"]) == (0, 0)
    bot.setup.storage.jobs.mark(f"outbox in {other_database}")  # As if it had gone away since.
    bot.thread("c").schedule("ring", "timer", after=0)
    assert (bot.resume(), told()) == (1, ["timer"])


@pytest.mark.backends("sqlite", "postgres", "mariadb", "redis")
def test_one_that_loses_a_race_for_its_conversation_is_not_lost(make_channel, monkeypatch):
    """A database store tries again inside a transaction of its own, which is not the caller's."""
    channel, seen = make_channel(), []
    channel.on_notice("news")(lambda thread, notice: seen.append(notice.id))
    turns = channel.setup.turns
    commit = turns.commit

    def after_a_rival(snapshot, change):
        monkeypatch.setattr(turns, "commit", commit)
        turns.mark_changed(snapshot.conversation)
        return commit(snapshot, change)

    monkeypatch.setattr(turns, "commit", after_a_rival)
    assert channel.dispatch(Notice(id="1", conversation="c", name="news")) == "handled"
    assert seen == ["1"]

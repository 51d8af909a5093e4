import io
import re

import pytest
from django.apps import apps
from django.core.management import CommandError, call_command
from django.core.management.color import no_style
from django.db import connections
from django.test import override_settings
from django.test.utils import CaptureQueriesContext

from chat_state import Retry, TranscriptsConfig, models, signals
from chat_state.runtime.engine.admission import Admission
from chat_state.runtime.upkeep import sweeps
from chat_state.stores.chat.usage import DAY, Receipt, Spender
from chat_state.stores.database import sweep
from chat_state.stores.ids import nonce
from chat_state.stores.records import UsageTotal
from chat_state.testing import advance
from chat_state.testing.helpers import outlast
from tests.support.backends import DATABASES, store_setting
from tests.support.events import mention

EVERY_KIND = "locks: 5, values: 5, lists: 5, events: 5, turns: 0, conversations: 5, actions: 5"


def run(*arguments):
    call_command("cleanup_expired", *arguments, stdout=(out := io.StringIO()))
    return out.getvalue()


@pytest.fixture
def litter(make_channel, store):
    def fill(count, ttl):
        brief = {"dedup_ttl": ttl, "action_retention": ttl, "transcripts": TranscriptsConfig(ttl)}
        channel = make_channel(f"bot {ttl}", **brief)
        channel.on_message(lambda thread, message: thread.callback("more", None))
        for number in range(count):
            key = f"{ttl}:{number}"
            store.set(key, 1, ttl)
            store.acquire_lock(key, owner="me", ttl=ttl)
            for _ in range(3):
                store.list_append(key, 1, ttl=ttl)
            channel.dispatch(mention(conversation=key))
        return channel

    return fill


def rows(store, model):
    return model.objects.using(store.using).filter(prefix=store.key_prefix)


@pytest.mark.backends(*DATABASES)
def test_the_command_counts_then_removes_only_what_has_expired(litter, store):
    swept = []
    signals.sweep_finished.connect(receiver := lambda counts, **kwargs: swept.append(counts))
    litter(5, 0.2)
    litter(2, 600)
    outlast(store, 1)
    assert f"Would remove from channel bot 0.2: {EVERY_KIND}, transcripts: 5" in run("--dry-run")
    assert swept == []
    output = run("--batch-size", "2", "-v", "2")
    assert f"Removed from channel bot 0.2: {EVERY_KIND}, transcripts: 5" in output
    assert re.findall(r"values: (\d+) so far", output) == ["2", "4", "5"]
    assert swept[-1]["values"] == 5
    signals.sweep_finished.disconnect(receiver)
    for name in ("Lock", "Sequence", "FinishedEvent", "Action", "Conversation"):
        assert rows(store, getattr(models, name)).count() == 2
    items = models.SequenceItem.objects.using(store.using)
    assert not items.exclude(sequence__in=models.Sequence.objects.using(store.using)).exists()


@pytest.mark.backends("sqlite")
def test_it_can_be_kept_to_one_store_and_names_bad_options(backend, make_store):
    aliases = {name: store_setting(backend, f"only {name}") for name in ("default", "second")}
    for name in aliases:
        make_store(f"only {name}").set("k", 1, 0.01)
    outlast(make_store("timer"))
    with override_settings(CHAT_STATE=aliases):
        assert re.fullmatch(r"Removed from second: .*values: 1,.*\n", run("--store", "second"))
        assert re.findall(r"values: (\d)", run()) == ["1", "0"]
        for bad, named in ((("--store", "third"), "third"), (("--batch-size", "0"), "batch_size")):
            with pytest.raises(CommandError, match=named):
                run(*bad)


@pytest.mark.backends(*DATABASES)
def test_what_is_renewed_after_being_selected_survives(store, monkeypatch):
    store.set("k", "old", 0.01)
    store.list_append("k", "old", ttl=0.01)
    outlast(store)
    select = sweep.due_batches

    def select_then_renew(database, due, *arguments):
        for ids in select(database, due, *arguments):
            if due.model is models.Sequence:
                store.list_append("k", "new")
            else:
                store.set("k", "new")
            yield ids

    monkeypatch.setattr(sweep, "due_batches", select_then_renew)
    assert sum(store.cleanup_expired().values()) == 0
    assert (store.get("k"), store.list_range("k")) == ("new", ["new"])


@pytest.mark.backends(*DATABASES, "redis", "eleven")
def test_sweeps_beside_each_other_and_live_traffic_remove_each_row_once(litter, store, children):
    litter(30, 0.05)
    outlast(store)

    def sweep_or_write(number, barrier):
        barrier.wait()
        if number < 3:
            return store.cleanup_expired(batch_size=4)["transcripts"]
        for key in (f"0.05:{n}" for n in range(30)):
            assert store.set_if_absent(key, "new") and store.list_append(key, "new") == 1
        return 0

    assert sum(children.race(4, sweep_or_write)) == 30
    for key in (f"0.05:{n}" for n in range(30)):
        assert (store.get(key), store.list_range(key)) == ("new", ["new"])


def plan(connection, sql, bitmaps=False):
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute(f"SET enable_seqscan = off; SET enable_bitmapscan = {bitmaps}")
        cursor.execute(f"{connection.ops.explain_query_prefix()} {sql}")
        return " ".join(str(cell) for row in cursor.fetchall() for cell in row)


@pytest.mark.backends(*DATABASES)
def test_sweeps_and_transcript_reads_walk_an_index(litter, store, make_channel):
    from chat_state.runtime.upkeep.sweeps import sweep as run_sweep

    # A planner rightly reads a whole table if other tests have left it full of expired rows.
    connection, tables = connections[store.using], apps.get_app_config("chat_state").get_models()
    names = [table._meta.db_table for table in tables]
    connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), names))
    channel = litter(150, 600)
    with connection.cursor() as cursor:
        analyze = "ANALYZE TABLE" if connection.vendor == "mysql" else "ANALYZE"
        cursor.execute(f"{analyze} chat_state_transcriptentry")
    with CaptureQueriesContext(connection) as queries:
        run_sweep(store, "cleanup_expired")
        channel.transcripts.list("web:U1", limit=20)
        channel.transcripts.list("web:U1", limit=20, conversation="600:1")
    selects = [q["sql"].rpartition("; ")[2] for q in queries if "ORDER BY" in q["sql"]]
    tables = {name for q in queries for name in re.findall(r"chat_state_(\w+)", q["sql"])}
    assert tables >= {"lock", "cacheentry", "transcriptentry", "chat", "file"}
    for sql in selects:
        found = plan(connection, sql)
        assert re.search(r"Index Cond|SEARCH \S+ USING|\b(range|ref)\b", found), (sql, found)
        # Only records that tie may have to be sorted.
        assert not re.search(r"(?<!Incremental )Sort  |B-TREE FOR ORDER|filesort", found), (
            sql,
            found,
        )


@pytest.mark.backends(*DATABASES)
def test_due_failed_and_a_users_turns_are_read_from_an_index(store, make_channel):
    channel, connection = make_channel(), connections[store.using]
    channel.on_message(lambda thread, message: None)
    for number in range(150):
        Admission(channel.setup, mention(conversation=f"c{number}", actor=f"U{number}")).admit()
    turns, other = store.storage.turns, make_channel("other").scope
    with connection.cursor() as cursor:
        analyze = "ANALYZE TABLE" if connection.vendor == "mysql" else "ANALYZE"
        for table in ("turn", "conversation"):
            cursor.execute(f"{analyze} chat_state_{table}")
    for indexes, read in [
        (["conv_due"], lambda: turns.due([other], 10)),
        (["turn_(state|arrival)"], lambda: list(turns.failed(channel.scope))),
        (
            ["turn_user", "turn_subject"],
            lambda: list(turns.of_user(channel.scope.user_ref("web:U1"))),
        ),
    ]:
        with CaptureQueriesContext(connection) as queries:
            read()
        for index, query in zip(indexes, queries, strict=True):
            assert re.search(
                f"chat_state_{index}",
                plan(connection, query["sql"].rpartition("; ")[2], bitmaps=True),
            )


@pytest.mark.parametrize("before", [None, 600])
def test_a_new_failed_retention_covers_the_turns_that_had_failed(make_bot, store, raw, before):
    def deploy(retention):
        bot = make_bot(failed_retention=retention, debounce=5, retry=Retry(attempts=1))
        bot.on_message(lambda thread, message: 1 / 0)
        return bot

    bot, words = deploy(before), f"words of {store.key_prefix}"
    bot.dispatch(mention(words, id="1")), bot.dispatch(mention(words, id="2")), advance(bot, 10)
    outlast(store)
    assert sweeps.sweep(deploy(300).store, "cleanup_expired")["turns"] == 0
    bot = deploy(0.01)
    assert sweeps.sweep(store, "cleanup_expired", dry_run=True)["turns"] == 2
    assert len(bot.failed()) == 1
    assert [sweeps.sweep(store, "cleanup_expired")["turns"] for _ in range(2)] == [2, 0]
    assert bot.failed() == [] and words not in raw()


def test_a_new_usage_retention_covers_earlier_days(make_channel, store):
    bot, today = make_channel(usage_retention=7 * DAY), store.now() // DAY * DAY
    for age in (7, 10):
        request = UsageTotal("", "", "user", today - age * DAY, "m")._replace(requests=age)
        by = Spender(bot.scope, "acme", "web:U1")
        store.storage.usage.add(by, request, Receipt(nonce(40), 60), None, None)
    assert sweeps.sweep(store, "cleanup_expired", dry_run=True)["usage"] == 3
    assert [sweeps.sweep(store, "cleanup_expired")["usage"] for _ in range(2)] == [3, 0]
    assert [bot.usage(by=by)[0].requests for by in ((), "tenant", "user")] == [7, 7, 7]

"""What the hot paths cost, in round trips. Their times are in the benchmark."""

from contextlib import contextmanager
from time import monotonic

import pytest
from django.db import connections
from django.test.utils import CaptureQueriesContext

from chat_state import TranscriptsConfig
from chat_state.runtime.effects import lease
from chat_state.testing.helpers import wait_until
from tests.support.events import click, follow_up, mention
from tests.support.processes import ROOT

pytestmark = pytest.mark.backends("postgres", "redis")


@pytest.fixture
def trips(backend, store, make_channel, monkeypatch):
    make_channel().dispatch(mention())  # It connects, and finds nothing to convert.

    @contextmanager
    def expect(count):
        if backend == "postgres":
            with CaptureQueriesContext(connections[backend]) as sent:
                yield
        else:
            from redis.connection import AbstractConnection

            sent, send = [], AbstractConnection.send_packed_command

            def counted(self, packed, *arguments, **options):
                sent.extend([] if b"\r\nEVAL\r\n" in packed[0] else packed)  # Once for each script.
                return send(self, packed, *arguments, **options)

            with monkeypatch.context() as patch:
                patch.setattr(AbstractConnection, "send_packed_command", counted)
                yield
        assert len(sent) == count, list(sent)

    return expect


def wait_for_last_write_to_age():
    until = monotonic() + lease._CONFIRMED_FOR
    wait_until(lambda: monotonic() > until)


@pytest.mark.backends("postgres")
def test_with_nobody_watching_its_cursor_a_thread_sends_as_many(make_channel, monkeypatch):
    exchange = pytest.importorskip("chat_state.stores.database.exchange").Exchange
    channel, sent, finish = make_channel(), [], exchange.finish
    channel.on_message(lambda thread, message: None)
    channel.dispatch(mention("connects"))
    monkeypatch.setattr(exchange, "finish", lambda *a: sent.append(a[0]._side) or finish(*a))
    channel.dispatch(mention())
    assert sent == [connections["postgres"]] * 3


def test_each_hot_store_operation_is_one(store, trips):
    for _ in range(2):
        for call in (
            lambda: store.get("k"),
            lambda: store.set("k", 1, 600),
            lambda: store.set_if_absent("new", 1, 600),
            lambda: store.is_subscribed("k"),
            lambda: store.acquire_lock("k", owner="me", ttl=600),
            lambda: store.release_lock("k", owner="me"),
            lambda: store.list_append("k", 1, max_len=1, ttl=600),
            lambda: store.list_range("k", -20),
        ):
            with trips(1):
                call()


def test_a_dispatch_is_three_and_a_refusal_is_one(make_channel, trips):
    channel = make_channel(concurrency="serial")
    channel.on_message(lambda thread, message: None)
    for event, count, outcome in [
        (mention("first"), 3, "handled"),
        (mention("second"), 3, "handled"),
        (mention("second"), 1, "duplicate"),
        (follow_up("third"), 1, "ignored"),
        (click("unknown"), 1, "expired"),
    ]:
        with trips(count):
            assert channel.dispatch(event) == outcome


def test_behind_a_running_turn_a_message_is_two_and_a_duplicate_one(make_channel, trips):
    channel = make_channel(concurrency="serial")

    @channel.on_message
    def answer(thread, message):
        for text, count in (("b", 2), ("c", 2), ("a", 1)) if message.text == "a" else ():
            with trips(count):
                channel.dispatch(mention(text))

    assert channel.dispatch(mention("a")) == "handled"


def test_each_call_on_a_thread_is_one(make_channel, trips):
    channel = make_channel(transcripts=TranscriptsConfig(retention=600, max_per_user=2))

    @channel.on_message
    def answer(thread, message):
        thread.subscribe()
        thread.set_state((thread.state() or 0) + 1)
        thread.transcript.last(20)
        thread.transcript.append("reply")

    for text in "ab":
        with trips(3 + 5):
            channel.dispatch(mention(text))


def test_a_serial_dispatch_with_state_and_transcript_is_seven(make_channel, trips):
    channel = make_channel(concurrency="serial", transcripts=TranscriptsConfig(600, 2))

    @channel.on_message
    def answer(thread, message):
        thread.set_state((thread.state() or 0) + 1)
        assert thread.transcript.last(20)[-1].text == message.text
        thread.transcript.append("reply")

    for text in "abc":
        with trips(7):
            channel.dispatch(mention(text))
    assert channel.thread("c").state() == 3


@pytest.mark.backends("postgres")
@pytest.mark.parametrize("steps", [0, 3])
def test_that_dispatch_is_four_commits_and_a_step_is_a_check_and_a_commit(
    make_channel, store, trips, steps
):
    channel = make_channel(concurrency="serial", transcripts=TranscriptsConfig())

    @channel.on_message
    def answer(thread, message):
        thread.set_state([thread.state(), len(thread.transcript.last(20))])
        for number in range(steps):
            wait_for_last_write_to_age()
            thread.once(str(number), list)
        thread.transcript.append("reply")

    def next_transaction():
        with connections[store.using].cursor() as cursor:
            return int(cursor.execute("SELECT pg_current_xact_id()::text").fetchone()[0])

    def commits(text):
        before = next_transaction()
        with trips(7 + 2 * steps):
            channel.dispatch(mention(text))
        return next_transaction() - before - 1

    assert min(map(commits, "abc")) == 4 + steps  # The least, since autovacuum commits too.


def test_a_click_is_three_and_a_rerun_sends_nothing_for_what_it_replays(make_channel, trips):
    channel = make_channel(transcripts=TranscriptsConfig())
    channel.on_action("go")(lambda thread, action: None)
    tokens = {}

    @channel.on_message
    def answer(thread, message):
        thread.set_state([thread.state(), thread.update_state(lambda state: 1)])
        thread.transcript.append("reply")
        tokens.update(thread.approval("go", None, choices=["yes"]))
        assert thread.attempt > 1

    with pytest.raises(AssertionError):
        channel.dispatch(mention())
    with trips(3 + 2):  # Those two read the turn's steps, and its own entries.
        assert channel.dispatch(mention()) == "handled"
    with trips(3):
        assert channel.dispatch(click(tokens["yes"])) == "handled"


@pytest.mark.backends("sqlite", "mariadb")
def test_the_portable_code_has_a_budget_too(make_channel, store):
    channel = make_channel(transcripts=TranscriptsConfig())

    @channel.on_message
    def answer(thread, message):
        thread.subscribe()
        thread.set_state((thread.state() or 0) + 1)
        thread.transcript.last(20)
        thread.transcript.append("reply")

    channel.dispatch(mention("first"))
    for most in (41, 1):
        with CaptureQueriesContext(connections[store.using]) as sent:
            channel.dispatch(mention("second"))
        assert len(sent) <= most


@pytest.mark.backends("eleven")
def test_an_eleven_method_store_costs_what_its_page_says(make_channel, store, monkeypatch):
    empty, full = make_channel("empty"), make_channel(transcripts=TranscriptsConfig())
    empty.on_message(lambda thread, message: None)

    @full.on_message
    def answer(thread, message):
        thread.set_state([thread.state() and 1, len(thread.transcript.last(20))])
        thread.transcript.append("reply")

    work = {
        "`list_append`": lambda n: store.list_append("list", n, max_len=5),
        "A duplicate event": lambda n: empty.dispatch(mention("same")),
        "A dispatch with an empty handler": lambda n: empty.dispatch(mention(str(n))),
        "A dispatch with state and transcript": lambda n: full.dispatch(mention(str(n))),
    }
    calls, run, rows = [], store.run, []
    monkeypatch.setattr(store, "run", lambda *arguments: (calls.append(1), run(*arguments))[1])
    for name, each in work.items():
        for number in range(12):
            calls.clear(), each(number)
        rows.append(f"| {name} | {len(calls)} |")
    assert "\n".join(rows) in (ROOT / "docs/custom-store.md").read_text(), rows

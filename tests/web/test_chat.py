"""The web chat beside the engine's other features, in one process."""

import threading
from itertools import pairwise

import pytest
from django.db import connections

from chat_state import Retry
from chat_state.contrib.pages import feed
from chat_state.contrib.pages.following import FAILED, RECONNECT
from chat_state.runtime.replies import chunks
from chat_state.testing import advance
from chat_state.testing.helpers import outlast, wait_until
from tests.support import backends
from tests.support.events import burst, texts
from tests.web.pages import User, events, said, text

on_postgres = pytest.mark.backends("postgres")


def holding(gate, *before, then=("!",)):
    yield from before
    gate.wait()
    yield from then


def read_until(stream, words):
    seen = ""
    while seen != words:
        seen += next(stream).get("delta", "")


def stored_chunks(bot, user):
    turns = bot.setup.turns
    queue = turns.unfinished(bot.scope.conversation(user.key))
    return sum(len(turns.chunks(turn.id)) for turn in queue)


@pytest.mark.backends(*backends.ALL)
def test_a_reader_gets_a_stream_from_the_store_alone(make_site, ann, gate, monkeypatch):
    monkeypatch.setattr(feed, "hear_piece", lambda *piece: None)  # As in another process.
    bot, first = make_site(), threading.Event()

    def words():
        yield "One"
        first.wait(60)
        yield from holding(gate, " t", "wo")

    bot.on_message(lambda thread, message: thread.reply(words()))
    read_until(stream := events(ann.ai(said("Hi"))), "One")
    first.set(), read_until(stream, " two")
    read_until(late := events(ann.get("stream")), "One two")
    assert (ann.history(), stored_chunks(bot, ann) > 1) == (["Hi"], True)
    gate.open()
    assert [[*each][-3:][0]["delta"] for each in (stream, late)] == ["!", "!"]
    assert (ann.history(), stored_chunks(bot, ann)) == (["Hi", "One two!"], 0)


@on_postgres
def test_chunks_are_written_in_batches(make_site, ann, monkeypatch):
    bot, writes, write = make_site(), [], chunks.ChunkWriter._write
    monkeypatch.setattr(
        chunks.ChunkWriter, "_write", lambda *a: writes.append(a[0].quiet_until) or write(*a)
    )

    def words():
        while len(writes) < 4:
            yield threading.Event().wait(0.005) or "a"

    bot.on_message(lambda thread, message: thread.reply(words()))
    assert text(ann.ai(said("Hi"))) == ann.history()[1]
    assert all(b - a >= chunks.BATCH for a, b in pairwise(writes))


@on_postgres
def test_all_open_streams_share_one_read_and_hold_no_connection(make_site, monkeypatch, gate):
    bot, reads = make_site(), []
    bot.on_message(lambda thread, message: thread.reply(holding(gate, "a")))
    streams = [events(User(chat=str(number)).ai(said("Hi"))) for number in range(5)]
    [read_until(stream, "a") for stream in streams]
    assert connections["postgres"].connection is None
    news = bot.setup.turns.news
    monkeypatch.setattr(
        bot.setup.turns, "news", lambda ids, s: reads.append(len(ids)) or news(ids, s)
    )
    wait_until(lambda: reads[-3:] == [5, 5, 5])
    gate.open()
    wait_until(lambda: not list(bot.setup.turns.busy(bot.scope)))  # No reader has read on.
    assert [[*stream][-1]["type"] for stream in streams] == ["finish"] * 5
    wait_until(lambda: not feed._rooms)


@pytest.mark.backends(*backends.ALL)
def test_stop_keeps_all_that_was_shown_and_a_late_one_ends_no_newer_turn(make_site, ann, gate):
    bot = make_site()
    bot.on_message(lambda thread, message: thread.reply(holding(gate, *message.text)))
    stream = events(ann.ai(said("abc")))
    answer = next(stream)["messageId"]
    read_until(stream, "abc")
    assert ann.post("ai/c/stop").json() == {"stopped": 1}
    assert [*stream][-1] == {"type": "finish", "messageMetadata": {"state": "stopped"}}
    read_until(stream := events(ann.ai(said("de"))), "de")
    assert ann.post("ai/c/stop", {"messageId": answer}).json() == {"stopped": 0}
    gate.open(), list(stream)
    assert ann.history() == texts(bot.transcripts.list("web:ann")) == ["abc", "abc", "de", "de!"]


@on_postgres
def test_stop_waits_for_a_last_chunk_that_is_slow_to_store(make_site, ann, gate, monkeypatch):
    bot, write = make_site(), chunks.ChunkWriter._write
    slowly = lambda *a, **k: (outlast(bot.store, 0.7 * bool(k)), write(*a, **k))  # noqa: E731
    monkeypatch.setattr(chunks.ChunkWriter, "_write", slowly)
    monkeypatch.setattr(chunks, "_LONGEST_BATCH", 60), monkeypatch.setattr(chunks, "BATCH", 60)

    def words():
        yield "One"
        wait_until(lambda: stored_chunks(bot, ann))
        yield from holding(gate, " two")

    bot.on_message(lambda thread, message: thread.reply(words()))
    read_until(stream := events(ann.ai(said("Hi"))), "One two")
    assert ann.post("ai/c/stop").json() == {"stopped": 1}
    gate.open(), list(stream)
    assert ann.history() == ["Hi", "One two"]


@on_postgres
def test_an_erasure_in_mid_answer_leaves_no_chunk_or_entry(make_site, ann, gate):
    bot = make_site()
    bot.on_message(lambda thread, message: thread.reply(holding(gate, "Secret")))
    read_until(stream := events(ann.ai(said("Hi"))), "Secret")
    bot.erase_user("web:ann"), gate.open()
    assert [*stream][-1]["type"] == "error"
    assert (ann.history(), stored_chunks(bot, ann), ann.page()["order"]) == ([], 0, [])


@on_postgres
@pytest.mark.parametrize("rerun", ["Hello there", "Help"])
def test_a_retry_goes_on_unseen_or_has_the_client_resume(make_site, ann, gate, rerun):
    def words(attempt):
        yield from holding(gate, "Hello", then=[1]) if attempt == 1 else rerun
        assert attempt > 1

    bot = make_site(retry=Retry(delay=0))
    bot.on_message(lambda t, m: t.reply(w for w in words(t.attempt) if isinstance(w, str)))
    read_until(stream := events(ann.ai(said("Hi"))), "Hello")
    gate.open()
    rest = [event.get("delta") or event.get("errorText", "") for event in stream]
    assert "".join(rest) == (RECONNECT if rerun == "Help" else " there")
    assert text(ann.get("stream")) == ann.history()[1] == rerun


@on_postgres
def test_a_failure_shows_the_apology_and_regenerate_retries_the_turn(make_site, ann):
    bot, paid = make_site(retry=Retry(attempts=1)), []
    bot.on_failure(lambda thread, failure: thread.reply("Sorry"))

    @bot.on_message
    def answer(thread, message):
        thread.once("pay", lambda: paid.append(1))
        assert thread.attempt > 1, "a secret"
        thread.reply("Paid")

    failed = [*events(ann.ai(said("Pay")))]
    assert (failed[-1]["errorText"], "Sorry" in str(failed), "secret" in str(failed)) == (
        FAILED,
        True,
        False,
    )
    assert (
        ann.page()["status"].items()
        >= {"state": "failed", "again": {"id": "Pay", "text": "Pay", "files": []}}.items()
    )
    assert (text(ann.ai(said("Pay"), trigger="regenerate-message")), paid) == ("Paid", [1])


@on_postgres
def test_regenerate_replaces_the_answer_and_withdraws_its_approval(make_site, ann):
    bot, tokens = make_site(), []

    @bot.on_message
    def answer(thread, message):
        tokens.append(thread.approval("pay", 1, choices=["yes"]))
        thread.reply(f"{len(tokens)} {texts(thread.transcript.last(9))}", buttons=tokens[-1])

    text(ann.ai(said("Hi")))
    for number in (2, 3):
        assert text(ann.ai(said("Hi"), trigger="regenerate-message")) == f"{number} ['Hi']"
    assert ann.history() == texts(bot.transcripts.list("web:ann")) == ["Hi", "3 ['Hi']"]
    assert ann.post("widget/c/click", {"id": "1", "token": tokens[0]["yes"]}).status_code == 410


@on_postgres
def test_each_message_of_a_burst_gets_the_one_answer(make_site, ann):
    bot = make_site(debounce=60)
    bot.on_message(lambda thread, message: thread.reply("+".join(burst(message))))
    responses = [ann.ai(said(words)) for words in "ab"]
    assert ann.history() == ["a", "b"]
    advance(bot, 60)
    assert ([*map(text, responses)], ann.history()) == (["a+b"] * 2, ["a", "b", "a+b"])


@on_postgres
def test_an_interrupted_answer_is_replaced_and_says_so(make_site, ann, gate):
    bot = make_site(concurrency="interrupt")
    bot.on_message(lambda t, m: t.reply(iter(["Both"]) if m.earlier else holding(gate, "First")))
    read_until(first := events(ann.ai(said("a"))), "First")
    assert text(ann.ai(said("b"))) == "Both"
    gate.open()
    assert ([*first][-1]["errorText"], ann.history()) == (RECONNECT, ["a", "b", "Both"])
    assert ann.page()["changed"][-1]["was_interrupted"]


@on_postgres
def test_a_dropped_message_is_a_409(make_site, ann, gate):
    bot = make_site(concurrency="drop")
    bot.on_message(lambda thread, message: gate.wait())
    assert [ann.send(words).status_code for words in "ab"] == [200, 409]
    gate.open()


@on_postgres
def test_a_page_shows_timers_replies_from_outside_files_and_old_approvals(make_site, ann):
    bot = make_site(delivery="inline")
    bot.on_timer("ring")(lambda thread, timer: thread.reply("Ring"))
    bot.on_action("pick")(lambda thread, action: thread.reply(f"Took {action.choice}"))

    @bot.on_message
    def answer(thread, message):
        thread.schedule("ring", after=0)
        buttons = thread.approval("pick", 1, choices=["a", "b"])
        thread.reply(thread.download(message.files[0]).decode(), buttons=buttons, labels={"a": "A"})

    file = {"name": "<b>.txt", "media_type": "text/plain", "url": "data:;base64,KipoaSoq"}
    ann.post("widget/c/send", {"id": "1", "files": [file]})
    bot.resume()
    sent, asked, ring = ann.page()["changed"]
    assert (sent["files"][0]["name"], asked["blocks"]) == (
        "<b>.txt",
        [["p", {"class": "plain"}, "**hi**"]],
    )
    assert (ring["blocks"][0][2], ann.page(seen=ann.page()["tag"])) == ("Ring", None)
    [bot.thread(ann.key).reply(f"News {number}") for number in range(100)]
    assert (ann.page()["has_earlier"], len(set(ann.page()["order"]))) == (True, 100)
    ann.post("widget/c/click", {"id": "1", **asked["buttons"][0]})
    _, asked, *_, took = ann.page(count=200)["changed"]
    assert (asked["buttons"], asked["chosen"], took["blocks"][0][2]) == ([], "A", "Took a")
    export = bot.export_user("web:ann")
    assert export.pop("files")[0]["base64"] == "KipoaSoq"
    assert "cs_" not in str(export) and "KipoaSoq" not in str(export)


@on_postgres
def test_a_rerun_after_the_reply_shows_it_once_with_its_buttons(make_site, ann):
    bot = make_site()

    @bot.on_message
    def answer(thread, message):
        thread.transcript.append("Sure?", data={"an agent's": "note"})
        thread.reply("Sure?", buttons=thread.approval("pay", 1, choices=["approve", "deny"]))
        assert thread.attempt > 2

    kinds = [event["type"] for event in events(ann.ai(said("Hi")))]
    assert (kinds.count("text-delta"), kinds[-2:]) == (1, ["tool-approval-request", "finish"])
    assert ann.history() == ["Hi", "Sure?"]

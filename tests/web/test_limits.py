"""Each stated limit, just past it and at ten times. Cost is measured in memory and in calls."""

import base64
import cProfile
import json
import pstats
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
from cryptography.fernet import Fernet
from django.db import connections

from chat_state import Message, TranscriptsConfig
from chat_state.contrib.pages import rate, sign_out
from chat_state.contrib.pages.following import RECONNECT
from chat_state.contrib.pages.markup import blocks_of
from chat_state.exceptions import RetryLater
from chat_state.runtime.replies import markdown
from chat_state.runtime.replies.spans import spans_of
from chat_state.testing import advance
from tests.support import backends
from tests.web.conftest import by_header
from tests.web.pages import User, events, said, text, urlconf
from tests.web.test_edits import settle

pytestmark = pytest.mark.backends("postgres")
MIB = 2**20


@contextmanager
def memory_under(mebibytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes * MIB
    finally:
        tracemalloc.stop()


def calls_made(work):
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def at_once(work, items):
    def closing(item):
        try:
            return work(item)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(10) as pool:
        return [*pool.map(closing, items)]


def file_of(size):
    url = f"data:;base64,{base64.b64encode(bytes(size)).decode()}"
    return {"name": "a.bin", "media_type": "application/zip", "url": url}


@pytest.fixture
def bot(make_site):
    bot = make_site(delivery="inline")
    bot.on_message(lambda thread, message: thread.reply("Ok"))
    return bot


@pytest.fixture
def stalled(make_bot, make_site):
    """Its first turn waits for an outage, and all others wait behind that."""
    bot = make_site({"rate": None})

    @bot.on_message
    def answer(thread, message):
        raise RetryLater(600)

    return bot


@pytest.fixture
def payload_reads(monkeypatch):
    def count(bot):
        reads, contents = [], bot.setup.turns.contents
        monkeypatch.setattr(
            bot.setup.turns, "contents", lambda id_: reads.append(1) or contents(id_)
        )
        return reads

    return count


# Messages a minute


@pytest.mark.backends("redis")
def test_an_actor_may_send_60_messages_a_minute(bot, ann):
    statuses = [User(chat=str(n % 7)).send(f"m{n}").status_code for n in range(600)]
    assert statuses == [200] * 60 + [429] * 540
    refused = [ann.ai(said("a")), ann.post("ag-ui", ag_ui_run("a"))]
    assert all(each.status_code == 429 and 0 < int(each["Retry-After"]) <= 60 for each in refused)
    assert User(chat="0").send("m0").json() == {"outcome": "duplicate"}
    assert (User("bob").send("a").status_code, ann.history()) == (200, [])


def ag_ui_run(content, **more):
    message = {"id": "1", "role": "user", "content": content}
    return {"threadId": "c", "runId": "r", "messages": [message], **more}


@pytest.mark.backends(*backends.ALL)
@pytest.mark.quick_for(["postgres"], ["redis"], ["sqlite"])
def test_the_rate_is_exact_for_requests_at_once_and_frees_up(make_site, ann, monkeypatch):
    bot = make_site({"rate": 5}, delivery="inline")
    bot.on_message(lambda thread, message: None)
    statuses = at_once(lambda n: User(chat=str(n)).send("a").status_code, range(20))
    assert sorted(statuses) == [200] * 5 + [429] * 15
    now = bot.store.now
    monkeypatch.setattr(bot.store, "now", lambda: now() + rate.WINDOW)
    assert ann.send("b").status_code == 200


def test_regenerations_and_callbacks_count_and_a_decision_does_not(make_site, ann):
    bot, tokens = make_site({"rate": 3}, delivery="inline"), {}
    bot.on_action("more")(lambda thread, action: None)

    @bot.on_message
    def answer(thread, message):
        tokens["callback"] = thread.callback("more", 1)
        tokens.update(buttons := thread.approval("more", 1, choices=["yes"]))
        thread.reply("Sure?", buttons=buttons)

    def click(name, id_):
        return ann.post("widget/c/click", {"id": id_, "token": tokens[name]})

    sent = [ann.send("a"), ann.send("a"), ann.send("a", again=True), click("callback", "1")]
    sent += [click("callback", "1"), click("callback", "2"), ann.send("a", again=True)]
    assert [each.status_code for each in (*sent, click("yes", "3"))] == [200] * 5 + [429, 429, 200]


# Waiting messages


def test_50_messages_may_wait_however_they_arrive(stalled, ann):
    ann.send("first")
    statuses = at_once(lambda n: User().send(f"m{n}").status_code, range(59))
    assert sorted(statuses) == [200] * 49 + [429] * 10
    known = ann.history()[0]
    assert (ann.send(known).status_code, User(chat="d").send("a").status_code) == (200, 200)
    stalled.delete_message(ann.key, known)
    assert ann.send("again").status_code == 200


@pytest.mark.backends("redis")
def test_a_refusal_and_a_history_cost_the_same_whatever_waits(stalled, ann, payload_reads):
    ann.send("first")
    reads, costs = payload_reads(stalled), []
    for numbers in (range(49), range(49, 998)):
        for n in numbers:
            stalled.dispatch(Message(id=str(n), conversation=ann.key, text="a", is_mention=True))
        assert (ann.send("b").status_code, reads) == (429, [])
        costs.append(calls_made(lambda: ann.send("b")))
    assert costs[1] < 2 * costs[0]
    assert len(ann.history()) == len(ann.history()) == len(reads) == 101


@pytest.mark.parametrize("count", [8, pytest.param(50, marks=pytest.mark.volume)])
def test_queued_files_are_not_read_with_the_history(stalled, ann, payload_reads, count):
    ann.send("first")
    reads, files = payload_reads(stalled), [file_of(1_800_000)]
    assert {ann.send(f"m{n}", files=files).status_code for n in range(count - 1)} == {200}
    with memory_under(15):
        histories = at_once(lambda n: len(User().history()), range(10))
    assert (histories, len(reads)) == ([count] * 10, count)


def test_a_page_shows_the_edit_of_a_message_that_waits(stalled, ann):
    ann.send("first"), ann.send("a"), ann.send("b")
    assert ann.history() == ["first", "a", "b"]
    stalled.edit_message(ann.key, "a", "A"), stalled.delete_message(ann.key, "b")
    assert ann.history() == ["first", "A"]


@pytest.mark.parametrize("waits", [False, True])
def test_a_regenerated_message_can_be_edited_and_deleted(make_bot, make_site, ann, waits):
    bot = make_site(debounce=60)
    bot.on_message(lambda thread, message: thread.reply("Ok"))
    for again in (False, True, True):
        advance(bot, 60), settle(bot), ann.send("old", id="1", again=again)
    if not waits:
        advance(bot, 60), settle(bot)
    assert (bot.edit_message(ann.key, "1", "new"), ann.history()[0]) == (True, "new")
    assert bot.delete_message(ann.key, "1")
    advance(bot, 60), settle(bot)
    assert bot.transcripts.list("web:ann", roles=["user"]) == []


# Bodies


@pytest.mark.parametrize("times", [1, 10])
def test_a_message_past_a_limit_is_a_413(bot, ann, times, settings):
    limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    for fields in [
        {"text": "x" * (100_000 * times + 1)},
        {"files": [file_of(1)] * (20 * times + 1)},
        {"padding": "x" * limit * times},
    ]:
        assert ann.send("a", **fields).status_code == 413
    assert ann.get(count=5000 * times + 1).status_code == 400
    assert (
        User(chat="c")
        .post("ai", {"id": "c" * (200 * times + 1), "messages": [said("a")]})
        .status_code
        == 400
    )
    assert ann.send("a", id="1" * (200 * times + 1)).status_code == 400
    assert ann.send("a", text="x" * 100_000, files=[file_of(1)] * 20).status_code == 200


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("widget/c/send", {"id": "1", "files": "MANY"}),
        ("ai", {"id": "c", "messages": [said("a") | {"parts": "MANY"}]}),
        ("ai", {"id": "c", "messages": "MANY"}),
        ("ag-ui", ag_ui_run("MANY")),
        ("ag-ui", ag_ui_run("a", resume="MANY")),
        ("ag-ui", ag_ui_run("a", messages="MANY")),
    ],
)
@pytest.mark.parametrize(
    ("item", "count"),
    [("{}", 80_000), ("1", 80_000), pytest.param("{}", 800_000, marks=pytest.mark.volume)],
)
def test_a_long_list_costs_little_more_than_its_json(bot, ann, route, body, item, count):
    sent = json.dumps(body).replace('"MANY"', f"[{','.join([item] * count)}]")
    ann.get()
    with memory_under(8 + count / 10_000):
        response = ann.post(route, sent)
    is_only_history = route == "ag-ui" and body["messages"] == "MANY" and item == "{}"
    assert response.status_code == (200 if is_only_history else 400)


# Replies and histories


def sparse_tables(size):
    table = f"{'h|' * 250}\n{'-|' * 250}\n" + "".join(f"w{n}\n" for n in range(250))
    return f"{table}\n" * (size // len(table))


SOURCES = {
    "sparse tables": sparse_tables,
    "a padded table": lambda size: f"{'h' * 40}|{'h' * 40}\n-|-\n" + "w|w\n" * (size // 4),
    "references": lambda size: f"[w]: http://a.test/{'a' * (size // 4)}\n\n" + "[w] " * (size // 6),
    "titles": lambda size: f"[w]: http://a.test '{'a' * (size // 4)}'\n\n" + "[w] " * (size // 6),
    "images": lambda size: (
        f"[a]: http://a.test/{'a' * (size // 4)}\n\n" + "![w][a] " * (size // 12)
    ),
    "styles in a link": lambda size: f"[{'*w* ' * (size // 4)}](http://a.test/{'a' * 450})",
}


@pytest.mark.backends("memory")
@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("size", [10_000, pytest.param(100_000, marks=pytest.mark.volume)])
def test_markdown_gives_in_proportion_to_its_source_and_loses_no_word(name, size):
    source = SOURCES[name](size)
    with memory_under(size / 1000):
        markdown.parse(source)
    blocks, spans = json.dumps(blocks_of(source, True)), spans_of(source)
    assert len(blocks) < 20 * size and sum(len(s.text) + len(s.link) for s in spans) < 6 * size
    for shown in (blocks, "".join(span.text for span in spans)):
        assert shown.count("w") >= source.count("w") - source.startswith("[w]:")


def test_quotes_that_end_in_a_plain_line_cost_in_proportion():
    short, long = (calls_made(partial(markdown.parse, "># a\nb\n" * n)) for n in (100, 1000))
    assert long < 12 * short


@pytest.mark.backends("memory")
@pytest.mark.system
def test_a_history_costs_in_proportion_to_its_length(make_site, ann):
    bot = make_site(transcripts=TranscriptsConfig(max_per_user=None))
    for number in range(5000):
        bot.thread(ann.key).transcript.append(str(number))
    short, long = (calls_made(partial(ann.get, count=n)) for n in (500, 5000))
    assert long < 12 * short and len(ann.history(count=5000)) == 5000


# Streams


def test_an_actor_may_hold_20_streams_and_a_refused_request_holds_none(bot, ann):
    assert {ann.ai(said(" ", "1")).status_code for _ in range(21)} == {400}
    held = [User(chat=str(n)).ai(said("a")) for n in range(20)]
    refused = [ann.ai(said("b")), ann.get("stream"), ann.post("ag-ui", ag_ui_run("b"))]
    refused.append(ann.client.get("/chat/widget/c/events"))
    assert {(each.status_code, each["Retry-After"]) for each in refused} == {(429, "2")}
    assert (ann.history(), text(User("bob").ai(said("a")))) == ([], "Ok")
    held[0].close()
    assert text(ann.ai(said("b"))) == "Ok"


@pytest.fixture
def writing(make_site, gate):
    """Its answers stop after one word, until the gate opens."""

    def words():
        yield "One"
        gate.wait()

    bot = make_site()
    bot.on_message(lambda thread, message: thread.reply(words()))
    yield bot
    gate.open()


def begun(user):
    stream = events(user.ai(said("Hi")))
    next(event for event in stream if event.get("delta"))
    return stream


def test_a_lost_key_is_a_503_and_ends_only_the_streams_that_need_it(writing, ann, settings, gate):
    old, new = Fernet.generate_key(), Fernet.generate_key()
    settings.CHAT_STATE_ENCRYPTION_KEYS = [old]
    stream = begun(ann)
    settings.CHAT_STATE_ENCRYPTION_KEYS = [new, old]
    other = begun(User("bob"))
    settings.CHAT_STATE_ENCRYPTION_KEYS = [new]
    writing.setup.turns.mark_changed(writing.scope.conversation(ann.key))
    assert [*stream][-1]["errorText"] == RECONNECT
    for refused in (ann.get(), ann.send("a"), ann.client.get("/chat/widget/c/events")):
        assert (refused.status_code, "unavailable" in refused.json()["error"]) == (503, True)
    gate.open()
    assert [*other][-1]["type"] == "finish"


@pytest.mark.parametrize("trouble", ["a cookie session", "an error", "no answer"])
def test_a_stream_ends_if_its_sign_in_cannot_be_checked(
    writing, ann, settings, monkeypatch, gate, trouble
):
    def identify(request):
        if sign_out.is_check(request):
            assert trouble != "an error"
            gate.wait() if trouble == "no answer" else request.session.get("member")
        return by_header(request)

    settings.ROOT_URLCONF = urlconf(writing, identify=identify)
    settings.MIDDLEWARE = ["django.contrib.sessions.middleware.SessionMiddleware"]
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
    stream = begun(ann)
    monkeypatch.setattr(sign_out, "CHECK_EVERY", 0.05)
    monkeypatch.setattr(sign_out, "CHECK_PATIENCE", 1.5 if trouble == "no answer" else 600)
    assert [*stream][-1]["errorText"] == RECONNECT

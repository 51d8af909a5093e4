"""What reading costs, as the history and the number of streams grow. Work is counted, not timed."""

import sys
import threading
from functools import partial
from queue import SimpleQueue

import pytest
from asgiref.sync import async_to_sync
from django.db import connections
from django.test import AsyncClient

from chat_state import TranscriptsConfig
from chat_state.contrib.pages import feed, wakeups
from chat_state.testing.helpers import wait_until
from tests.web.pages import User, events, said

pytestmark = pytest.mark.backends("memory")
RUN = {"threadId": "c", "runId": "r"}
STREAMS = {
    "ai": lambda user: user.get("stream"),
    "ag-ui": lambda user: user.post("ag-ui", RUN),
    "widget": lambda user: user.client.get("/chat/widget/c/events", {"count": 5000}),
}
# The other routes read at most 100 items.
READS = {
    "messages": lambda user: user.get(count=5000).json(),
    "widget": lambda user: user.page(count=5000),
}


def lines_run(work):
    """In this thread. Unlike a count of calls, it sees a loop that calls nothing."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("shape", ["many answers", "one answer"])
def test_each_route_costs_in_proportion_to_the_history(make_site, shape):
    transcripts = TranscriptsConfig(max_per_user=None)
    bot = make_site({"rate": None}, delivery="inline", transcripts=transcripts)
    bot.on_message(lambda thread, m: [thread.reply(f"R{n}") for n in range(int(m.text))])
    few, many = User("few"), User("many")
    for user, count in ((few, 40), (many, 400)):
        for number, replies in enumerate([count] if shape == "one answer" else [1] * (count // 2)):
            user.send(str(replies), id=str(number))
    for name, read in READS.items():
        read(few)
        assert lines_run(partial(read, many)) < 11 * lines_run(partial(read, few)), name


@pytest.fixture
def dictate(make_site):
    """Adds a piece to a user's answer, and waits until the turn has taken it. None ends it."""
    bot = make_site(transcripts=TranscriptsConfig(max_per_user=None))
    queues = {}

    def words(conversation):
        while (given := queues.setdefault(conversation, SimpleQueue()).get())[0] is not None:
            yield given[0]
            given[1].set()

    def dictate(user, piece):
        queues.setdefault(user.key, SimpleQueue()).put((piece, taken := threading.Event()))
        assert piece is None or taken.wait(60)

    bot.on_message(lambda thread, message: thread.reply(words(message.conversation)))
    dictate.bot = bot
    yield dictate
    for queue in queues.values():
        queue.put((None,))


def read_until(stream, words):
    return next(event for event in stream if words in str(event))


@pytest.mark.parametrize("protocol", STREAMS)
def test_a_piece_costs_the_same_whatever_the_history(dictate, protocol):
    costs = []
    for user, history in ((User("few"), 1), (User("many"), 300)):
        for number in range(history):
            dictate.bot.thread(user.key).transcript.append(str(number))
        user.send("Hi"), dictate(user, "first ")
        read_until(stream := events(response := STREAMS[protocol](user)), "first")
        own = []
        for piece in ("second ", "third ", "fourth "):
            dictate(user, piece)
            own.append(lines_run(partial(read_until, stream, piece.strip())))
        costs.append(min(own))
        response.close()
    assert costs[1] < 1.5 * costs[0]


def test_under_load_pieces_wait_but_not_the_first_or_the_end(dictate, ann, monkeypatch):
    monkeypatch.setattr(wakeups, "interval", lambda: 600)
    monkeypatch.setattr(feed, "_poll_interval", lambda: 600)
    monkeypatch.setattr("chat_state.contrib.pages.streams._WSGI_COMMENT_EVERY", 600)
    stream = events(ann.ai(said("Hi")))
    assert next(stream)["type"] == "start"
    dictate(ann, "a")
    assert read_until(stream, "text-delta")["delta"] == "a"
    dictate(ann, "b"), dictate(ann, "c"), dictate(ann, None)
    assert [event.get("delta") or event["type"] for event in stream] == ["bc", "text-end", "finish"]


def test_streams_wake_less_often_as_more_are_active(monkeypatch):
    monkeypatch.setattr(wakeups, "_active", set())
    interrupts = []
    first, *others = (wakeups.Wakeups(lambda: interrupts.append(1)) for _ in range(1000))
    first.set_active(True)
    assert wakeups.interval() == 0
    [other.set_active(True) for other in others]
    assert wakeups.interval() == wakeups.LONGEST_INTERVAL
    monkeypatch.setattr(wakeups, "interval", lambda: 600)
    next(waits := first.waits(float("inf")))
    first.note_piece(), first.note_piece()
    assert (interrupts, [*waits]) == ([], [])


@pytest.mark.backends("postgres")
def test_under_asgi_a_send_opens_no_connection_of_its_own(make_site, ann):
    make_site().on_message(lambda thread, message: thread.reply("Ok"))
    connections.close_all()
    post = partial(async_to_sync(AsyncClient().post), headers={"X-User": "ann"})
    response = post("/chat/widget/c/send", {"id": "1", "text": "Hi"}, "application/json")
    assert (response.status_code, connections["postgres"].connection) == (200, None)
    wait_until(lambda: ann.history() == ["Hi", "Ok"])


def test_a_process_does_not_poll_for_its_own_chunks(dictate, ann, monkeypatch):
    stream = events(response := ann.ai(said("Hi")))
    dictate(ann, "first"), read_until(stream, "first")
    turns, asked = dictate.bot.setup.turns, []
    news = turns.news
    monkeypatch.setattr(turns, "news", lambda ids, steps: asked.append(steps) or news(ids, steps))
    wait_until(lambda: asked[-3:] == [[]] * 3)
    response.close()

import json
import re
from contextlib import suppress

import pytest
from django.contrib.admin.models import LogEntry
from django.test import override_settings
from django.utils import timezone

from chat_state import Retry, TranscriptsConfig
from chat_state.admin import display, entries, failures, inbox, lists, search
from chat_state.contrib import web
from chat_state.exceptions import StoreUnavailable
from chat_state.runtime import registry
from chat_state.stores import MemoryStore
from chat_state.stores import backend as backends
from chat_state.testing import advance
from chat_state.testing.helpers import outlast
from tests.admin.pages import BASE, HOSTILE, confirm, links, page, text_of
from tests.stores.test_database import Router
from tests.support.backends import DATABASES
from tests.support.events import click, mention

pytestmark = pytest.mark.backends(*DATABASES, "redis")
LISTS = ["overview", "conversation", "turn", "lock", "action", "transcriptentry"]
LISTS += ["subscription", "cacheentry", "inbox", "feedback"]
WITH_TEXT = ("turn", "transcriptentry", "inbox", "feedback")
ODD = f"{HOSTILE}\0\ud800"


@pytest.fixture
def bot(empty, make_channel, store):
    """Hostile text and a token, everywhere that they can get to."""
    channel = make_channel(transcripts=TranscriptsConfig())

    @channel.on_message
    def answer(thread, message):
        channel.token = token = thread.approval(ODD, message.text, choices=[ODD])[ODD]
        thread.subscribe(), thread.ask_for_staff(message.text + token)
        thread.set_state([message.text, token])
        thread.transcript.append(token)
        raise ValueError(message.text + token)

    who = {"conversation": ODD, "actor": HOSTILE}
    with suppress(ValueError):
        channel.dispatch(mention(f"private {ODD}", **who))
    with suppress(Exception):
        channel.dispatch(click(channel.token, **who))
    store.set(ODD, "bot token")
    store.subscribe(ODD)
    store.acquire_lock(ODD, owner=ODD, ttl=600)
    return channel


def crawl(client, names):
    todo, seen = [f"{BASE}{name}/" for name in names], {}
    while todo:
        if (url := todo.pop()) not in seen and (response := client.get(url)).status_code != 403:
            seen[url] = text_of(response)
            todo += links(seen[url], BASE)
    return seen


@pytest.mark.parametrize("use_tz", [True, False])
def test_every_page_escapes_text_and_shows_no_token_or_cache_value(staff, bot, store, use_tz):
    with override_settings(USE_TZ=use_tz):
        pages = crawl(staff(), LISTS)
    everything = "".join(pages.values())
    assert len(pages) > 20
    assert "private &lt;script&gt;" in everything
    assert "11\xa0bytes" in everything
    assert bot.token[3:] not in everything
    assert "bot token" not in everything


@pytest.mark.backends("sqlite")
def test_shortening_a_text_leaves_no_part_of_a_token(bot):
    for padding in range(30):
        assert "cs_" not in display.text("x" * padding + f"{bot.token} " * 20)


def test_text_needs_the_turn_or_transcript_permission(staff, bot):
    others = [f"view_{name}" for name in LISTS if name not in WITH_TEXT]
    pages = crawl(staff(*others), LISTS)
    assert any("/conversation/" in url and "/change/" in url for url in pages)
    assert "private" not in "".join(pages.values())
    assert "private" in "".join(crawl(staff("view_conversation", "view_turn"), LISTS).values())
    assert crawl(staff("view_user"), LISTS) == {}


def test_odd_searches_and_ids_are_no_error(staff, bot):
    client, odd = staff(), "\U0001f600\xe9"
    for name in LISTS:
        for text in (odd, "\0"):
            page(client, f"{name}/", q=text)
            assert client.get(f"{BASE}{name}/{text}/change/").status_code in (302, 404)
    assert "private" in page(client, "turn/", q=bot.failed()[0].turn_id)


def test_a_value_cannot_be_guessed_through_the_url(staff, bot):
    for guess in ("%22b", "%22x"):
        assert "11\xa0bytes" in page(staff(), f"cacheentry/?value__startswith={guess}")
    assert "/change/" not in page(staff("view_action"), "action/", q="private")
    assert "11\xa0bytes" not in page(staff(), "cacheentry/", q="bot token")


def test_the_conversation_page_says_why_it_is_silent(staff, make_channel, gate):
    client, channel = staff(), make_channel(concurrency="serial")
    channel.on_message(lambda thread, message: gate.wait() if message.text == "slow" else 1 / 0)

    def shown():
        return page(client, "conversation/open/", channel="bot", key="c")

    (other := make_channel("other")).thread("c").set_state(1)
    other.resume()  # Which says nothing of "bot".
    assert "Nothing is stored under this key" in shown() and "<bdi>other</bdi> has it" in shown()
    assert "It is not subscribed, so only mentions" in shown()
    with suppress(ZeroDivisionError):
        channel.dispatch(mention("bad"))
    with gate.holding(channel, mention("slow")):
        channel.dispatch(mention("behind it"))
        reasons = ["A turn failed", "1 waits behind it", "not subscribed", "Nothing is resuming"]
        assert [part for part in (*reasons, "Queue (2)", "pid") if part not in shown()] == []
        assert 'class="success"' not in shown()
    assert all(part in shown() for part in ("2 turns failed", "ZeroDivisionError"))
    channel.setup.turns.forget_head_if_idle(channel.scope.conversation("c"))
    assert links(page(client, "conversation/"), channel.scope.conversation("c").id)


def test_a_web_conversation_needs_no_subscription(staff, make_channel):
    key = web.conversation("ann", "c")
    (channel := make_channel()).on_mention(lambda thread, message: None)
    channel.thread(key).set_state(1)
    shown = page(staff(), "conversation/open/", channel="bot", key=key)
    assert "subscribed," not in shown and "Nothing is waiting." in shown


def test_the_conversation_page_has_retries_bursts_timers_and_tool_calls(staff, make_bot):
    bot = make_bot(
        debounce=60, retry=Retry(delay=7200, max_delay=7200), transcripts=TranscriptsConfig()
    )

    @bot.on_message
    def answer(thread, message):
        thread.transcript.append("Looking", data={"tool": f"look_up {HOSTILE}"})
        thread.schedule("nudge", after=100_000)
        raise OSError

    def shown():
        return page(staff(), "conversation/open/", channel="bot", key="c")

    bot.dispatch(mention("a")), bot.dispatch(mention("b"))
    assert "A burst is being gathered" in shown()
    advance(bot, 60)
    parts = ("its next attempt is in", "A burst of 2", "Timer: nudge", "/cancel/", "look_up &lt;")
    assert [part for part in parts if part not in shown()] == []


def test_a_result_that_a_summary_repeats_is_shown_once(staff, make_channel):
    note = {"parts": [{"result": {"id": "1", "value": "paid out"}}]}
    transcript = make_channel(transcripts=TranscriptsConfig()).thread("c", user_id="u").transcript
    for more in ({"call": "refund()"}, {"mark": "compacted"}):
        transcript.append("", "tool", data={"agent_run": note | more})
    assert page(staff(), "conversation/open/", channel="bot", key="c").count("paid out") == 1


def test_two_approvals_of_one_conversation_differ(staff, make_channel):
    for order in (41, 42):
        make_channel().thread("c").approval(
            "pay", {"order": order}, choices=["y"], allowed="anyone"
        )
    assert all(f"order&quot;: {order}" in page(staff(), "action/") for order in (41, 42))


def test_a_search_takes_words_apart_a_bare_id_and_a_word_that_is_a_key(staff, make_channel):
    channel = make_channel(transcripts=TranscriptsConfig())
    add(channel, 1, "refund my parcel", user="teams:U9", platform="teams")
    add(channel, 1, "hello", conversation="refund")

    def found(term):
        shown = page(staff(), "transcriptentry/", q=term)
        return "parcel 0." in shown, "hello 0." in shown

    assert [*map(found, ("parcel  REFUND", "U9", "refund"))] == [(True, False)] * 2 + [(True, True)]


def test_a_channel_on_another_store_is_listed_and_counted(staff, make_channel):
    channel = make_channel("elsewhere", adapter=MemoryStore())
    channel.on_message(lambda thread, message: 1 / 0)
    with suppress(ZeroDivisionError):
        channel.dispatch(mention())
    assert "ZeroDivisionError" in page(staff(), "turn/")
    assert "MemoryStore cannot list its own keys" in page(staff(), "cacheentry/")
    overview = page(staff(), "overview/")
    assert 'badge bad">1<' in overview
    assert "No sweep is running" in overview


@pytest.mark.backends("postgres")
def test_it_follows_a_router(staff, store, bot):
    registry.channels.clear()
    with override_settings(CHAT_STATE={}, DATABASE_ROUTERS=[Router(store.using)]):
        assert "private &lt;script&gt;" in page(staff(), "transcriptentry/")


def add(channel, count, text="line", user="ann", **fields):
    fields = {"role": "user", "conversation": "c", "platform": "web"} | fields
    for number in range(count):
        channel.transcripts.append(user, f"{text} {number}.", **fields)


def test_transcripts_are_found_by_each_filter_within_their_retention(staff, make_channel, store):
    add(make_channel("shortened", transcripts=TranscriptsConfig()), 1, "too old")
    make_channel("shortened", transcripts=TranscriptsConfig(0.01))
    add(make_channel(transcripts=TranscriptsConfig(0.01)), 1, "too old")
    add(make_channel(transcripts=TranscriptsConfig()), 1, "usual")
    rare = {"user": "bob", "conversation": "d", "platform": "slack", "role": "tool"}
    add(make_channel("removed", transcripts=TranscriptsConfig()), 1, "50%\0rare", **rare)
    del registry.channels["removed"]
    outlast(store)
    client = staff("view_transcriptentry")
    for name, value in [*rare.items(), ("channel", "removed"), ("q", "RARE"), ("q", "bob")]:
        found = page(client, "transcriptentry/", **{name: value})
        assert ("rare 0." in found, "usual 0." in found) == (True, False), name
    today = page(client, "transcriptentry/", date=timezone.localdate().isoformat())
    assert ("usual 0." in today, "too old" in today) == (True, False)
    assert "usual 0." not in page(client, "transcriptentry/", date="2001-01-01", role="\xe9")
    assert "too old" not in page(client, "transcriptentry/chat/", user="ann")


def test_history_and_lists_have_pages(staff, make_channel):
    client, channel = staff(), make_channel(transcripts=TranscriptsConfig())
    add(channel, 2, "of 2"), add(channel, 60, "of 60")
    for query in ({}, {"user": "ann"}, {"role": "user"}, {"channel": "bot"}, {"q": "of"}):
        first = page(client, "transcriptentry/", **query)
        both = first + page(client, links(first, "p=2")[0])
        assert re.findall(r"<bdi>of (\d+ \d+)", both) == [
            f"{count} {number}" for count in (60, 2) for number in reversed(range(count))
        ]
    newest = page(client, "transcriptentry/chat/", user="ann")
    assert newest.index("of 60 10.") < newest.index("of 60 59.")
    older = page(client, links(newest, "before=")[0])
    assert ("of 60 9." in older, "of 60 10." in older, links(older, "before=")) == (True, False, [])


@pytest.mark.backends("postgres", "redis")
@pytest.mark.system
def test_each_page_reads_as_much_at_ten_times_the_data(staff, make_channel, store, monkeypatch):
    client, channel = staff(), make_channel(transcripts=TranscriptsConfig(), concurrency="serial")
    monkeypatch.setattr(failures, "DEPTH", 8), monkeypatch.setattr(lists, "DEPTH", 8)
    monkeypatch.setattr(lists, "PER_PAGE", 2), monkeypatch.setattr(search, "PER_PAGE", 2)
    monkeypatch.setattr(search, "BATCH", 3), monkeypatch.setattr(inbox, "_ROWS_SHOWN", 5)
    monkeypatch.setattr(backends, "PAGE", 8), monkeypatch.setattr(entries, "PAGE", 8)
    backend, counts = type(store.storage.backend), []
    read = backend.read

    def counting(self, queries, **options):
        rows = read(self, queries, **options)
        counts.append(1 + sum(map(len, rows.found)))
        return rows

    @channel.on_message
    def answer(thread, message):
        thread.subscribe(), thread.set_state(1), thread.schedule("later", after=9999)
        thread.ask_for_staff(), thread.approval("pay", 1, choices=["y"], allowed="staff")
        raise OSError

    def costs(numbers):
        for number in numbers:
            with suppress(OSError):
                channel.dispatch(mention(conversation=f"c{number}", actor=f"U{number}"))
        paths = [f"{name}/?q={word}" for name in LISTS for word in ("", "absent", "c0")]
        paths += ["conversation/open/?channel=bot&key=c0", "transcriptentry/chat/?user=web:U0"]
        with monkeypatch.context() as patch:
            patch.setattr(backend, "read", counting)
            for path in paths:
                counts.clear(), page(client, path)
                yield path, sum(counts)

    small, large = dict(costs(range(16))), dict(costs(range(16, 160)))
    assert [path for path in small if large[path] > small[path] + 4] == []  # Ids are random.


def test_a_search_that_stops_short_says_so_and_can_go_on(staff, make_channel, monkeypatch):
    monkeypatch.setattr(lists, "DEPTH", 5)
    for name in ["wanted", *"abcdef"]:
        make_channel().thread("c").approval(name, 1, choices=["y"], allowed="anyone")
    short = page(client := staff(), "action/", q="wanted")
    assert "Not all records were searched" in short and "<bdi>wanted" not in short
    whole = page(client, links(short, "depth=")[0])
    assert "Not all records" not in whole and "<bdi>wanted" in whole


@pytest.mark.backends("postgres")
def test_a_store_that_is_away_hides_no_other_and_stops_an_erasure(staff, bot, make_channel):
    class Away(MemoryStore):
        def now(self):
            raise StoreUnavailable("It is away.")

    make_channel("away", adapter=Away())
    listed = page(client := staff(), "turn/")
    assert "It is away." in listed and "private" in listed
    refused = client.post(f"{BASE}transcriptentry/erase/?user=web:{HOSTILE}")
    assert refused.status_code == 503 and bot.failed()
    assert client.get(links(listed, "/discard/?all")[0]).status_code == 503
    assert all(page(client, f"{name}/", q="c") for name in LISTS if name != "overview")


@pytest.mark.backends("postgres")
def test_a_channel_that_has_moved_is_listed_once_and_erased_in_both_stores(
    staff, make_channel, store
):
    kept = {"transcripts": TranscriptsConfig()}
    for name in ("bot", "removed", "also removed"):
        add(make_channel(name, **kept), 1, "old words")
    make_channel("other").thread("c").approval("pay", 1, choices=["y"], allowed="anyone")
    del registry.channels["removed"], registry.channels["also removed"]
    add(make_channel(adapter=MemoryStore(key_prefix=store.key_prefix), **kept), 1, "new words")
    listed = page(client := staff(), "transcriptentry/")
    assert (listed.count("old words"), listed.count("new words")) == (3, 1)
    assert page(client, "action/").count("<bdi>pay") == 1
    client.post(f"{BASE}transcriptentry/erase/?user=ann")
    assert "words 0" not in page(client, "transcriptentry/")


def test_a_removed_channel_that_has_only_a_private_state_left_is_erased(staff, make_channel):
    old = make_channel("removed")
    old.on_message(lambda thread, message: thread.set_state(message.text))
    old.dispatch(event := mention("old words", is_private=True))
    del registry.channels["removed"]
    make_channel()
    staff().post(f"{BASE}transcriptentry/erase/?user=web:U1")
    assert old.thread(event.conversation).state() is None


def test_a_search_finds_a_word_that_is_also_a_key_and_never_a_token(staff, bot):
    bot.thread("private").schedule("ring", after=60)
    found = page(client := staff(), "turn/", q="private")
    assert "Timer: ring" in found and "ValueError" in found
    for name in ("turn/", "transcriptentry/"):
        assert "/change/" not in page(client, name, q=bot.token[:8])
    assert "/release/" in page(client, "lock/", q="alert")


def test_an_overdue_timer_is_counted_as_stalled(staff, make_channel):
    channel = make_channel(lock_ttl=0.01)
    channel.thread("c").schedule("ring", after=0.01)
    outlast(channel.store, 0.05)
    assert 'stalled conversations" class="chat-state-badge bad">1<' in page(staff(), "overview/")


def test_export_and_erase_are_audited_without_the_user(staff, bot):
    client = staff("view_transcriptentry", "export_user", "erase_user")
    history = page(client, links(page(client, "transcriptentry/"), "/chat/")[0])
    [erase] = links(history, "transcriptentry/erase/")
    export = b"".join(client.post(erase.replace("/erase/", "/export/")).streaming_content)
    assert json.loads(export)["channels"][0]["transcripts"][0]["text"] == f"private {ODD}"
    assert "Entries: 2, turns: 2, actions: 1" in confirm(client, page(client, erase))
    assert bot.transcripts.list(f"web:{HOSTILE}") == []
    assert LogEntry.objects.count() == 2
    assert "script" not in str(list(LogEntry.objects.values()))


def test_a_search_ignores_case_in_any_script(staff, make_channel):
    add(make_channel(transcripts=TranscriptsConfig()), 1, "Привет, Ärger (a+b)")
    for term in ("привет", "ärger"):
        assert "(a+b) 0." in page(staff(), "transcriptentry/", q=term)

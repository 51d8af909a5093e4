import json

import pytest
from django.test import RequestFactory

from chat_state import Retry, TranscriptsConfig
from chat_state.contrib import slack, telegram
from chat_state.runtime.effects.entries import AGENT_NOTE, HAS_SUMMARY, Entries
from chat_state.testing import advance
from tests.reruns.flaky import fail_first
from tests.support.events import burst, mention, texts
from tests.support.platforms import (
    BOT,
    SIGNING_SECRET,
    signed,
    slack_event,
    telegram_post,
    telegram_update,
)

pytestmark = pytest.mark.backends("postgres", "redis", "memory")


@pytest.fixture
def make_chat(make_bot):
    def make(during=lambda thread: None, **options):
        bot = make_bot(transcripts=TranscriptsConfig(), **options)
        bot.seen = []
        bot.said = lambda key="c": texts(bot.thread(key).transcript.last(20, everyone=True))

        @bot.on_message
        def answer(thread, message):
            bot.seen.append(burst(message))
            thread.transcript.append("ok")
            during(thread)

        return bot

    return make


@pytest.mark.backends("sqlite", "postgres", "mariadb", "redis", "eleven")
def test_an_answered_message_changes_in_its_place(make_chat):
    bot = make_chat()
    for text in "abc":
        bot.dispatch(mention(text))
    assert bot.edit_message("c", "a", "A") and bot.delete_message("c", "b")
    assert not bot.delete_message("c", "b") and not bot.edit_message("c", "c", "C", platform="sms")
    assert (bot.said(), len(bot.seen)) == (["A", "ok", "ok", "c", "ok"], 3)


def test_in_a_burst_that_waits(make_chat):
    bot = make_chat(debounce=60)
    for text in "abc":
        bot.dispatch(mention(text))
    assert bot.delete_message("c", "a") and bot.edit_message("c", "b", "B")
    advance(bot, 60)
    assert (bot.seen, bot.said()) == ([["B", "c"]], ["B", "c", "ok"])


def test_in_a_burst_that_is_retried(make_chat):
    bot = make_chat(fail_first, debounce=1, retry=Retry(delay=60))
    for text in "abc":
        bot.dispatch(mention(text))
    advance(bot, 2)
    assert bot.delete_message("c", "a") and bot.edit_message("c", "b", "B")
    assert bot.delete_message("c", "c")
    advance(bot, 100)
    assert (bot.seen[1:], bot.said()) == ([["B", ""]], ["B", "ok"])


@pytest.mark.parametrize("text", ["new", None])
def test_no_rerun_writes_the_old_words_back(make_chat, text):
    def during(thread):
        if thread.attempt == 1:
            assert bot.edit_message("c", "old", text) if text else bot.delete_message("c", "old")
        fail_first(thread)

    bot = make_chat(during, retry=Retry(delay=0))
    bot.dispatch(mention("old"))
    assert (bot.seen, bot.said()) == ([["old"], [text or ""]], [*filter(None, [text]), "ok"])


def test_nor_does_an_attempt_that_has_just_read_them(make_chat, monkeypatch):
    bot, append = make_chat(), Entries.append_message

    def edit_first(*arguments):
        monkeypatch.setattr(Entries, "append_message", append)
        assert bot.edit_message("c", "old", "new")
        append(*arguments)

    monkeypatch.setattr(Entries, "append_message", edit_first)
    bot.dispatch(mention("old")), bot.resume()
    assert (bot.seen, bot.said()) == ([["new"]], ["new", "ok"])


def test_a_failed_turn_and_its_report(make_chat):
    bot = make_chat(fail_first, retry=Retry(attempts=1))
    bot.on_failure(lambda thread, failure: fail_first(thread))
    bot.dispatch(mention("old"))
    assert bot.edit_message("c", "old", "new")
    assert [turn.event.text for turn in bot.failed()] == ["new", "new"]
    assert bot.delete_message("c", "old") and bot.failed() == []


def test_before_the_message_itself(make_chat):
    bot = make_chat()
    assert not bot.edit_message("c", "a", "A") and not bot.delete_message("c", "b")
    assert (bot.resume(), bot.seen) == (0, [])
    assert [bot.dispatch(mention(text)) for text in "ab"] == ["queued", "duplicate"]
    assert bot.seen == [["A"]]


def test_a_summary_goes_with_a_message_that_it_covers(make_chat):
    summary = {AGENT_NOTE: {HAS_SUMMARY: True}}
    bot = make_chat(lambda thread: thread.transcript.append("summary", "tool", data=summary))
    bot.dispatch(mention("a")), bot.dispatch(mention("b")), bot.dispatch(mention("c", actor="U2"))
    bot.delete_message("c", "b")
    assert bot.said() == ["a", "ok", "summary", "ok", "c", "ok"]


@pytest.mark.backends("memory")
def test_slacks_edits_previews_and_deletions(make_chat):
    bolt = pytest.importorskip("slack_bolt")
    from slack_bolt.authorization import AuthorizeResult

    bot = make_chat()
    who = {"enterprise_id": None, "team_id": "T1", "bot_token": "xoxb-1", "bot_user_id": "UBOT"}
    app = bolt.App(signing_secret=SIGNING_SECRET, authorize=lambda: AuthorizeResult(**who))
    slack.connect(app, bot)
    first = slack_event("4242", channel="D1")
    old, key = first["event"], slack.message(first).conversation

    def send(**event):
        body = first | {"event": {"type": "message", "channel": "D1"} | event}
        raw, headers = signed(body)
        assert app.dispatch(bolt.BoltRequest(body=raw.decode(), headers=headers)).status == 200
        return bot.said(key)

    def change(at, text, **more):
        new = old | {"text": text, "edited": {"ts": at}} | more
        return send(subtype="message_changed", ts=at, message=new, previous_message=old)

    assert send(**old) == ["4242", "ok"]
    assert change("3", "second") == change("2", "first") == ["second", "ok"]
    assert change("4", "4242", attachments=[{"text": "A page"}]) == ["second", "ok"]
    assert send(subtype="message_deleted", ts="5", deleted_ts=old["ts"], previous_message=old) == [
        "ok"
    ]
    assert len(bot.seen) == 1


def post_to_telegram_view(bot, update):
    view = telegram.webhook_view(bot, secret_token="s", bot_username=BOT)
    secret = {"X-Telegram-Bot-Api-Secret-Token": "s"}
    request = RequestFactory().post("/", json.dumps(update), "application/json", headers=secret)
    assert view(request).status_code == 200


@pytest.mark.backends("memory")
def test_telegrams_edits_also_before_their_message(make_chat):
    bot = make_chat()
    update = telegram_update("old")
    key = telegram.message(update, bot_username=BOT).conversation

    def send(update):
        post_to_telegram_view(bot, update)
        return bot.said(key)

    def edit(at, text):
        return send(
            {"update_id": at, "edited_message": update["message"] | {"text": text, "edit_date": at}}
        )

    assert (edit(2, "early"), send(update)) == ([], ["early", "ok"])
    assert edit(4, "last") == edit(3, "late") == ["last", "ok"]


@pytest.mark.backends("memory")
def test_telegrams_deletions_in_a_business_chat(make_chat):
    bot, where = make_chat(), {"business_connection_id": "B:1"}
    posts = [telegram_post(text, message_id=n, **where) for n, text in enumerate("abc", 1)]
    updates = [{"update_id": 1, "business_message": post} for post in posts]
    gone = {"chat": posts[0]["chat"], "message_ids": [1, 3], **where}
    for update in (*updates, {"update_id": 2, "deleted_business_messages": gone}):
        post_to_telegram_view(bot, update)
    key = telegram.message(updates[0], bot_username=BOT).conversation
    assert bot.said(key) == ["ok", "b", "ok", "ok"]

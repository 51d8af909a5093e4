"""What people see while a stream is written, and what can happen to its drafts."""

import threading

import pytest

from chat_state import Outlet
from chat_state.contrib import slack
from chat_state.exceptions import RetryLater
from chat_state.runtime.replies import drafts
from chat_state.testing import advance, capture_replies
from chat_state.testing.helpers import wait_until
from tests.platforms.chats import slowly
from tests.support.events import mention
from tests.support.platform_rules import Refusal
from tests.support.platforms import BOT

pytestmark = pytest.mark.backends("postgres")
on_slack = pytest.mark.parametrize("chat", ["slack"], indirect=True)
on_telegram = pytest.mark.parametrize("chat", ["telegram"], indirect=True)


def test_a_silent_stream_keeps_its_sign_up_and_its_last_words_are_shown(chat, api, monkeypatch):
    monkeypatch.setattr(drafts, "_RENEW_AFTER", 0.02)

    def stream():
        api.sent("assistant.threads.setStatus" if chat.name == "slack" else "sendChatAction", 3)
        yield from "ab"
        wait_until(lambda: api.chat() == ["ab"])

    chat.run(lambda thread: chat.reply(thread, stream()), 0)
    assert chat.transcript() == ["ab"]


@on_slack
def test_where_slack_has_no_sign_a_message_stands_in_and_does_not_stay(chat, api):
    def stream(attempt):
        seen.append(api.chat())
        yield from slowly(OSError() if attempt == 1 else "Hi")

    chat.key, seen = "slack:A1:T1:D1", []
    chat.run(lambda thread: chat.reply(thread, stream(thread.attempt)), 0)
    assert (seen, api.chat()) == ([["Working…"]], [])
    advance(chat.bot, 100)
    assert api.chat() == ["Hi"]


@on_telegram
@pytest.mark.parametrize("has_drafts", [True, False])
def test_a_private_chat_gets_previews_and_one_message(chat, api, has_drafts):
    chat.key = f"telegram:{BOT}:7"
    api.script["sendMessageDraft"] = [] if has_drafts else [Refusal(404, "Not Found")]
    chat.run(lambda t: chat.reply(t, slowly("**a", "**", "b", "c" if t.attempt > 1 else OSError())))
    assert api.chat() == ["**a**bc"]
    assert bool(api.sent("sendMessageDraft")) == has_drafts == (not api.sent(chat.edit))


def test_the_answer_is_posted_though_its_draft_was_deleted(chat, api):
    def stream():
        yield "a"
        api.messages.clear()
        yield from "bc"

    def handler(thread):
        chat.reply(thread, stream())
        assert thread.attempt > 1

    chat.run(handler)
    assert (api.chat(), len(api.sent(chat.post)), chat.bot.failed()) == (["abc"], 2, [])


def test_an_emoji_in_two_halves_is_one_emoji(chat, api):
    def handler(thread):
        chat.reply(thread, "a\ud83d\ude00"), chat.reply(thread, slowly("b\ud83d", "\ude00"))

    chat.run(handler)
    assert api.chat() == chat.transcript() == ["a\U0001f600", "b\U0001f600"]
    assert "?" not in str([fields.get("text") for _, fields in api.calls])


@on_slack
def test_streams_in_two_processes_share_the_workspaces_edits(chat, api, children, monkeypatch):
    monkeypatch.setattr(slack.outlet.SlackOutlet, "pause", 0.2)
    api.gap = 0.05  # Far less, since a busy machine can delay a call on its way.

    def work(number, barrier):
        threads = [chat.bot.thread(f"slack:A1:T1:C{number}{n}:1.0") for n in range(2)]
        streams = [
            threading.Thread(target=chat.reply, args=[each, slowly(*"abcdefghijklmnopqrst")])
            for each in threads
        ]
        barrier.wait()
        [each.start() for each in streams], [each.join() for each in streams]

    children.race(2, work)
    assert api.chat() == ["abcdefghijklmnopqrst"] * 4


@on_slack
def test_a_lost_post_is_found_in_a_long_thread_at_one_page_an_attempt(chat, api):
    def busy():
        for number in range(20):
            api.answer(chat.post, {"channel": "C1", "token": "", "text": f"{number}", "blocks": []})

    api.messages |= {f"1.{number}": {"text": "old", "blocks": []} for number in range(100)}
    busy()
    api.script[chat.post] = ["lost"]
    api.script["conversations.replies"] = [None, Refusal(429, "ratelimited")]
    chat.run(lambda thread: chat.reply(thread, "Once"))
    assert (api.chat().count("Once"), len(api.sent("conversations.replies"))) == (1, 2)


@on_slack
def test_a_channel_that_is_migrating_is_tried_again(chat, api):
    api.script[chat.post] = [Refusal(400, "external_channel_migrating")]
    chat.run(lambda thread: chat.reply(thread, "Hi"))
    assert api.chat() == ["Hi"]


def test_an_outlet_needs_only_post(make_bot):
    class Pager(Outlet):
        limit = 10

        def post(self, part):
            if len(sent) == 1 and not tries:
                tries.append(part.mark)
                raise RetryLater(5)
            sent.append((part.text, part.mark))

    bot, sent, tries = make_bot(), [], []
    bot.add_outlet("c", Pager)
    bot.on_message(lambda t, m: t.reply(slowly("**One** ", "two ", "three"), markdown=True))
    bot.dispatch(mention()), advance(bot, 5)
    assert ([text for text, _ in sent], tries) == (["One two ", "three"], [sent[1][1]])


def test_capture_takes_the_place_of_every_outlet(chat, api):
    def handler(thread):
        buttons.update(thread.approval("pay", 1, choices=["yes"]))
        chat.reply(thread, slowly("**a** " * 2000, "b"), buttons=buttons, markdown=True)
        assert thread.attempt > 1

    buttons = {}
    with capture_replies(chat.bot) as replies:
        chat.run(handler)
    assert [(r.conversation, r.text, r.buttons) for r in replies] == [
        (chat.key, "**a** " * 2000 + "b", buttons)
    ]
    chat.reply(chat.bot.thread(chat.key), "After")
    assert api.chat() == ["After"]

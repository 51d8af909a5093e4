"""``reply`` on both platforms, sync and async. The rate limits are scaled down."""

import asyncio
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chat_state import Retry, TranscriptsConfig
from chat_state.contrib import slack, telegram
from chat_state.contrib._splitting import split
from chat_state.contrib.slack.replies import SlackOutlet
from chat_state.contrib.telegram.replies import TelegramOutlet
from chat_state.exceptions import InvalidValue
from chat_state.testing import advance
from tests.support.events import click, mention, texts
from tests.support.platform_api import Refusal

pytestmark = pytest.mark.backends("postgres")
SECRET = "123:very-secret"
LONG = "".join(f"{n} <é&> \U0001f600\n" for n in range(700))


class Chat:
    """One conversation, whose handlers call ``work(thread, event, reply)``."""

    def __init__(self, name, is_async, api, bot):
        self.name, self.is_async, self.api, self.bot = name, is_async, api, bot
        if name == "slack":
            self.module, self.key = slack, "slack:A1:T1:C1:1.0"
            self.client = pytest.importorskip("slack_sdk").WebClient(SECRET, base_url=api.url)
            self.post, self.edit = "chat.postMessage", "chat.update"
        else:
            self.module, self.key = telegram, "telegram:bot:7:5"
            self.client = telegram.Client(SECRET, api_url=api.url)
            self.post, self.edit = "sendMessage", "editMessageText"

    def reply(self, thread, text, **options):
        if self.is_async:
            return asyncio.run(self.module.areply(thread, self.client, text, **options))
        return self.module.reply(thread, self.client, text, **options)

    def run(self, handler, seconds=100):
        self.bot.on_message(lambda thread, message: handler(thread))
        self.bot.dispatch(mention(conversation=self.key, platform=self.name))
        advance(self.bot, seconds)

    def press(self, token):
        return self.bot.dispatch(click(token, conversation=self.key, platform=self.name))

    def transcript(self):
        return texts(self.bot.transcripts.list(f"{self.name}:U1", roles=["assistant"]))


@pytest.fixture(params=["slack", "slack async", "telegram", "telegram async"])
def chat(request, api, make_bot, monkeypatch):
    for outlet in (SlackOutlet, TelegramOutlet):
        monkeypatch.setattr(outlet, "pause", 0.02)
    bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(delay=10))
    yield Chat(request.param.split()[0], "async" in request.param, api, bot)
    assert (api.pings, api.too_fast) == ([], 0)


def slowly(*chunks):
    for chunk in chunks:
        time.sleep(0.025)  # A model's pace, which is past the pause between two edits.
        if isinstance(chunk, Exception):
            raise chunk
        yield chunk


def test_a_rerun_posts_nothing_again_and_records_what_was_seen(chat, api):
    def handler(thread):
        thread.once("nested", lambda: chat.reply(thread, "one"))
        assert chat.reply(thread, f"attempt {thread.attempt}") == "attempt 1"
        chat.reply(thread, slowly("th", "ree")), chat.reply(thread, " ")
        calls.append(len(api.calls))
        assert thread.attempt == 3

    calls = []
    chat.run(handler)
    assert api.chat() == chat.transcript() == ["one", "attempt 1", "three"]
    assert calls == [4, 4, 4]
    where = api.sent(chat.post)[0]
    assert (where.get("thread_ts"), where.get("message_thread_id")) in [("1.0", None), (None, 5)]


def test_nothing_in_the_text_pings(chat, api):
    text = "<!channel> <@U2> \U0001f600@everyone &amp; bob@example.com " + "@name " * 150
    chat.run(lambda thread: chat.reply(thread, text + "\ud800"))
    assert api.chat() == [text + "?"]


@pytest.mark.parametrize("fault", [Refusal(429, "ratelimited"), Refusal(500, "internal_error")])
def test_a_long_text_goes_on_from_the_part_that_failed(chat, api, fault):
    api.script[chat.post], api.retry_after = [None, fault], 500

    def handler(thread):
        api.gap = 0.02 * (thread.attempt == 1)
        chat.reply(thread, LONG, buttons=thread.approval("pay", 1, choices=["yes"]))

    chat.run(handler, 0)
    assert len(api.chat()) == 1
    assert advance(chat.bot, 450) == (fault.args[0] != 429)
    advance(chat.bot, 50)
    assert ("".join(api.chat()), chat.transcript()) == (LONG + "[yes]", [LONG])


def test_what_can_never_work_is_not_retried_and_shows_no_token(chat, api, caplog):
    api.script[chat.post] = ["lost", Refusal(403, "is_blocked")]
    api.script["conversations.replies"] = [Refusal(400, "missing_scope")]
    errors = []

    def handler(thread):
        try:
            chat.reply(thread, "hi")
        except Exception as error:
            errors.append(error)
            raise

    chat.run(handler)
    [failed] = chat.bot.failed()
    assert (failed.attempt, "is_blocked" in failed.error, chat.transcript()) == (2, True, [])
    assert [error.__context__ for error in errors] == [None, None]
    assert SECRET not in failed.error + caplog.text + repr(errors)


@pytest.mark.parametrize("chat", ["slack"], indirect=True)
@pytest.mark.parametrize("key", ["slack:A1:T1:C1:1.0", "slack:A1:T1:D1"])
def test_slack_posts_once_though_its_answer_is_lost(chat, api, key):
    api.script[chat.post], chat.key = ["lost"], key
    chat.run(lambda thread: chat.reply(thread, f"attempt {thread.attempt}"))
    assert api.chat() == chat.transcript() == ["attempt 2"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_stream_edits_within_the_rate_limit(chat, api, is_async):
    chunks = [LONG[at : at + 100] for at in range(0, len(LONG), 100)]

    def stream():
        for chunk in chunks:
            time.sleep(0.002)
            yield chunk

    async def astream():
        task = asyncio.current_task()
        for chunk in stream():
            yield chunk
            assert asyncio.current_task() is task  # As a framework's cancel scopes need.

    api.gap, api.script[chat.edit] = 0.02, [Refusal(500, "internal_error")]
    chat.run(lambda thread: chat.reply(thread, astream() if is_async else stream()), 0)
    assert ("".join(api.chat()), chat.transcript()) == (LONG, [LONG])
    assert api.sent(chat.post)[0]["text"].startswith("0 ") and api.sent(chat.edit)


@pytest.mark.parametrize("second", ["stream", "text"])
def test_a_rerun_reuses_the_streams_messages(chat, api, second):
    def handler(thread):
        if thread.attempt == 1:
            chat.reply(thread, slowly("a", LONG, "b", "c", "d", OSError()))
        chat.reply(thread, slowly("Short ", "now") if second == "stream" else "Short now")

    chat.run(handler, 0)
    first, *others = api.messages
    advance(chat.bot, 100)
    assert others and list(api.messages) == [first]
    assert api.chat() == chat.transcript() == ["Short now"]


def test_a_finished_stream_is_not_read_again_after_a_429(chat, api):
    api.script[chat.edit], api.retry_after = [Refusal(429, "ratelimited")], 60
    chat.run(
        lambda t: chat.reply(t, slowly("a", "b", "c") if t.attempt == 1 else slowly(OSError()))
    )
    assert (api.chat(), len(api.sent(chat.edit))) == (["abc"], 1)


def test_a_stopped_turn_stops_its_stream(chat, api):
    def stream():
        yield "a"
        chat.bot.cancel(chat.key)
        yield from slowly("b", "c")

    chat.run(lambda thread: chat.reply(thread, stream()))
    assert (api.chat(), chat.bot.failed()) == (["a"], [])


@pytest.mark.parametrize("outcome", ["Decided: Pay it", "Timed out"])
def test_an_outcome_replaces_the_buttons(chat, api, outcome):
    def ask(thread):
        tokens = thread.approval("pay", 1, choices=["yes", "no"], timeout=500)
        chat.reply(thread, "Pay <50>?", buttons=tokens, labels={"yes": "Pay it"})

    chat.bot.on_action("pay")(lambda thread, action: chat.reply(thread, "Done"))
    chat.run(ask)
    assert api.chat() == ["Pay <50>?[Pay it][no]"]
    api.script[chat.edit] = [Refusal(429, "ratelimited")]
    if outcome != "Timed out":
        chat.press(api.tokens()[0])
    advance(chat.bot, 1000)
    assert api.chat() == [f"Pay <50>?\n\n{outcome}", "Done"]


def test_a_callback_keeps_its_button(chat, api):
    chat.bot.on_action("more")(lambda thread, action: chat.reply(thread, "More"))
    chat.run(lambda thread: chat.reply(thread, "Hi", buttons={"more": thread.callback("more", 1)}))
    chat.press(api.tokens()[0])
    assert api.chat() == ["Hi[more]", "More"]


def test_from_a_timer_a_failure_and_outside_a_turn(chat, api):
    chat.bot.on_timer("ring")(lambda thread, timer: (chat.reply(thread, "Ring"), 1 / 0))
    chat.bot.on_failure(lambda thread, failure: chat.reply(thread, "Sorry"))
    chat.run(lambda thread: thread.schedule("ring", after=5), 1000)
    chat.reply(chat.bot.thread(chat.key), slowly("Ne", "ws"))
    assert api.chat() == ["Ring", "Sorry", "News"]


def test_an_agents_answer_is_in_the_transcript_once(chat):
    def handler(thread):
        thread.transcript.append("Hi", data={"tool calls": []})
        chat.reply(thread, "Hi"), chat.reply(thread, "Hi")

    chat.run(handler)
    assert chat.transcript() == ["Hi", "Hi"]


def test_bad_replies_are_refused_by_name(chat, api):
    thread = chat.bot.thread(chat.key)
    for text, options, cause in [
        (None, {}, "not NoneType"),
        (b"bytes", {}, "not int"),
        ("x" * 100_001, {}, "100,000"),
        ("", {"buttons": {"yes": "token"}}, "needs some text"),
    ]:
        with pytest.raises(InvalidValue, match=cause):
            chat.reply(thread, text, **options)
    with pytest.raises(InvalidValue, match="key was not made by"):
        chat.reply(chat.bot.thread("web:1"), "hi")
    assert api.calls == []


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("ab \n\U0001f600"), st.text("ab \n"))
def test_parts_fit_lose_nothing_and_stay_as_the_text_grows(text, more):
    parts, later = (list(split(each, 8, lambda t: len(t.encode()))) for each in (text, text + more))
    assert all(part.strip() and len(part.encode()) <= 8 for part in parts)
    assert "".join("".join(parts).split()) == "".join(text.split())
    assert later[: len(parts[:-1])] == parts[:-1]

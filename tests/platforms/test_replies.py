"""``reply`` on both platforms, sync and async. The rate limits are scaled down."""

import asyncio
import time

import pytest
from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import InvalidValue
from chat_state.testing import advance
from tests.platforms.chats import SECRET, slowly
from tests.support.events import staff_reply
from tests.support.platform_rules import Refusal

pytestmark = pytest.mark.backends("postgres")
LONG = "".join(f"{n} <é&> \U0001f600\n" for n in range(700))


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
    assert calls == [5, 5, 5]  # With the sign that the bot is working.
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
    error, cause = (ImproperlyConfigured, "add_outlet") if chat.is_async else (InvalidValue, "key")
    with pytest.raises(error, match=cause):
        chat.reply(chat.bot.thread("web:1"), "hi")
    assert api.chat() == []


@pytest.mark.parametrize("order", [1, -1])
def test_only_the_buttons_of_an_approval_for_staff_are_left_out(chat, api, order):
    def handler(thread):
        handler.token = thread.callback("more", 1)
        both = thread.approval("pay", 1, choices=["yes"], allowed="staff") | {"More": handler.token}
        chat.reply(thread, "Pay?", buttons=dict([*both.items()][::order]))

    chat.run(handler)
    assert api.tokens() == [handler.token] and "staff have been asked" in api.chat()[0]


def test_staff_have_their_name_shown_and_their_approval_has_no_buttons(chat, api):
    def handler(thread):
        buttons = thread.approval("pay", 1, choices=["yes"], allowed="staff")
        chat.reply(thread, "Pay?", buttons=buttons)
        handler.key = thread.conversation

    chat.run(handler)
    chat.connect(), chat.bot.on_action("pay")(lambda thread, action: None)
    assert api.chat() == ["Pay?\n\nOur staff have been asked to decide this."]
    [approval] = chat.bot.approvals()
    chat.bot.decide(approval.id, "yes", by="dana")
    for _ in range(2):
        chat.bot.dispatch(staff_reply("Hi <!channel>", handler.key))
    assert approval.question == "Pay?" and not api.pings
    assert api.chat() == ["Pay?\n\nDecided: yes", "Dana: Hi <!channel>"]

"""``thread.context``, and the turns that inherit it."""

from dataclasses import replace

import pytest

from chat_state import Click, Notice, Retry
from chat_state.exceptions import InvalidValue
from chat_state.testing import advance
from tests.support.events import mention

ACME = {"org": "acme"}


def with_context(text="hi", context=ACME, **fields):
    return replace(mention(text, **fields), context=context)


def click(token, actor="U1"):
    return Click(id=actor, conversation="c", token=token, actor=actor)


@pytest.fixture
def bot(make_channel):
    bot = make_channel(concurrency="serial", retry=Retry(attempts=2, delay=0))
    bot.seen, bot.tokens = [], {}

    def note(name):
        return lambda thread, event: bot.seen.append((name, thread.context))

    bot.note = note
    return bot


def test_a_message_and_a_notice_each_have_their_own(bot):
    bot.on_message(bot.note("message")), bot.on_notice("done")(bot.note("notice"))
    bot.dispatch(with_context()), bot.dispatch(mention("plain"))
    bot.dispatch(Notice(id="1", conversation="c", name="done", context=[1]))
    assert bot.seen == [("message", ACME), ("message", None), ("notice", [1])]
    assert bot.thread("c").context is None


def test_approvals_timers_and_timeouts_inherit_it_and_pass_it_on(bot):
    @bot.on_message
    def ask(thread, message):
        thread.context["org"] = object()  # The handler's own copy.
        bot.tokens |= thread.approval("pay", 1, choices=["yes"], allowed=["boss"])
        thread.approval("late", 1, choices=["yes"], timeout=60)

    @bot.on_action("pay")
    def pay(thread, action):
        bot.note("pay")(thread, action)
        thread.schedule("remind", after=30)

    bot.on_action("late")(bot.note("timeout")), bot.on_timer("remind")(bot.note("timer"))
    bot.dispatch(with_context())
    assert bot.dispatch(click(bot.tokens["yes"], "boss")) == "handled"
    advance(bot, 61)
    assert bot.seen == [("pay", ACME), ("timer", ACME), ("timeout", ACME)]


def test_another_users_click_on_a_callback_does_not_get_it(bot):
    @bot.on_message
    def offer(thread, message):
        bot.tokens["more"] = thread.callback("more", 1, allowed="anyone")

    bot.on_action("more")(bot.note("more"))
    bot.dispatch(with_context())
    bot.dispatch(click(bot.tokens["more"])), bot.dispatch(click(bot.tokens["more"], "U2"))
    assert bot.seen == [("more", ACME), ("more", None)]


@pytest.mark.parametrize("failing", ["message", "timer"])
def test_a_rerun_and_on_failure_have_it(bot, failing):
    def fail(thread, event):
        bot.note("attempt")(thread, event)
        raise ValueError

    bot.on_timer("later")(fail), bot.on_failure(bot.note("failure"))
    bot.on_message(fail if failing == "message" else lambda t, m: t.schedule("later", after=5))
    try:
        bot.dispatch(with_context())
    except ValueError:
        assert failing == "message"
    advance(bot, 6)
    assert bot.seen == [("attempt", ACME), ("attempt", ACME), ("failure", ACME)]


def test_a_burst_has_that_of_its_newest_message(make_channel):
    bot, seen = make_channel(concurrency="serial", delivery="background", debounce=60), []
    bot.on_message(lambda thread, message: seen.append(thread.context))
    bot.dispatch(with_context("a", 1)), bot.dispatch(with_context("b", 2))
    advance(bot, 61)
    assert seen == [2]


def test_it_is_encrypted_exported_and_erased(bot, raw, use_keys, new_key):
    use_keys(new_key())

    @bot.on_message
    def ask(thread, message):
        thread.approval("pay", 1, choices=["yes"])
        thread.schedule("remind", after=30)

    bot.dispatch(with_context(context="the secret org"))
    assert "the secret org" not in raw()
    found = bot.export_user("web:U1")
    assert [each["context"] for each in found["turns"] + found["actions"]] == ["the secret org"] * 2
    bot.erase_user("web:U1")
    assert not any(bot.export_user("web:U1")[name] for name in ("turns", "actions"))


def test_what_is_no_json_is_refused(bot):
    bot.on_message(bot.note("message"))
    with pytest.raises(InvalidValue, match="not JSON"):
        bot.dispatch(with_context(context={"org": object()}))
    assert bot.seen == []

"""An agent's approvals, beside later messages, other users and deploys."""

import pydantic_ai
import pytest

from chat_state import TranscriptsConfig
from chat_state.contrib import telegram
from chat_state.contrib.telegram.replies import TelegramOutlet
from chat_state.exceptions import RetryLater
from chat_state.testing import advance
from tests.support import backends
from tests.support.events import click, mention, texts
from tests.support.models import calls, lines, says

pytestmark = pytest.mark.backends("postgres")


def refund(order):
    return calls("refund", order=order, note="")


def results(request):
    return [line for line in lines(request) if line.startswith("result")]


@pytest.mark.backends(*backends.ALL)
@pytest.mark.quick_for(("postgres", 80, 1), ("redis", 30, 1), ("memory", 80, 0))
@pytest.mark.parametrize("failures", [0, 1])
@pytest.mark.parametrize("second", [30, 80])
def test_a_new_request_replaces_the_open_one(shop, model, second, failures):
    model.script += [refund(80), refund(5), refund(second), says("Paid"), says("Bye")]
    shop.failures, bot = failures, shop.deploy(approval={"timeout": 5000})
    for text, actor in (("Refund 80", "U1"), ("Refund 5", "U2"), ("No, this", "U1")):
        bot.dispatch(mention(text, actor=actor)), advance(bot, 100)
    old, others, new = (reply.buttons["approve"] for reply in shop.posted)
    assert "withdraws this request" in results(model.requests[2])[0]
    assert bot.dispatch(click(old)) == "expired"
    bot.dispatch(click(new)), advance(bot, 100), bot.dispatch(mention("Thanks")), advance(bot, 100)
    withdrawn, waiting, paid = results(model.requests[-1])
    assert "withdrawn" in withdrawn and "waits" in waiting and paid == "result: paid"
    assert bot.thread("c").revoke(others)
    assert (advance(bot, 10_000), shop.ran) == (0, [f"refund {second}"])


def test_the_old_buttons_say_so_also_after_a_failure_before_the_reply(
    shop, model, api, monkeypatch
):
    monkeypatch.setattr(TelegramOutlet, "pause", 0)
    bot, client = (
        shop.make_bot(transcripts=TranscriptsConfig()),
        telegram.Client("1:a", api_url=api.url),
    )

    @bot.on_message
    async def answer(thread, message):
        reply = await shop.framework.run(
            thread, shop.agent(), message, ask=lambda calls: f"{calls[0].arguments['order']}?"
        )
        assert thread.attempt > 1
        await telegram.areply(thread, client, reply.text, buttons=reply.buttons)

    model.script += [refund(80), refund(30)]
    for text in "ab":
        bot.dispatch(mention(text, conversation="telegram:bot:7:5")), advance(bot, 100)
    assert api.chat() == ["80?\n\nReplaced by a newer request", "30?[approve][deny]"]
    assert texts(bot.transcripts.list("web:U1", roles=["assistant"])) == ["80?", "30?"]


def test_the_model_knows_of_a_call_that_ran_beside_one_that_waits(shop, model):
    model.script += [[calls("look_up", order=1), refund(1)], says("Half of it")]
    bot = shop.deploy()
    bot.dispatch(mention("a")), bot.dispatch(mention("Did it work?"))
    looked, waiting = results(model.requests[-1])
    assert "19.90" in looked and "has not run yet" in waiting


def test_what_a_manager_approves_is_the_customers(shop, model):
    model.script += [refund(1), says("Paid")]
    bot = shop.deploy(approval={"allowed": ["boss"]})
    bot.dispatch(mention()), bot.dispatch(click(shop.posted[0].buttons["approve"], actor="boss"))
    assert shop.thread.user_id == "web:U1" and "paid" in str(bot.export_user("web:U1"))
    bot.erase_user("web:U1")
    assert bot.thread("c").transcript.last(50, everyone=True) == []


@pytest.mark.parametrize("change", ["arguments", "removed"])
def test_an_approved_call_that_no_longer_fits_is_shown_to_the_user(shop, model, change):
    model.script += [refund(1), says("All done"), says("No")]
    bot = shop.deploy()
    bot.dispatch(mention())

    async def changed(order: int, iban: str):
        shop.ran.append("changed")

    changed.__name__ = "refund"
    shop.tools["refund"] = changed if change == "arguments" else None
    bot.dispatch(click(shop.posted[0].buttons["approve"])), bot.dispatch(mention("Paid?"))
    assert (
        shop.posted[1].text.startswith("Approved, but not run")
        and '"order": 1' in shop.posted[1].text
    )
    assert shop.ran == [] and "unknown" not in results(model.requests[-1])[0].replace(
        "Unknown tool", ""
    )


def test_a_call_that_has_run_is_not_asked_about_when_its_tool_gains_a_guard(shop, model):
    model.script += [refund(1), 529, says("Paid")]
    shop.is_guarded, bot = False, shop.deploy()
    bot.dispatch(mention())
    shop.is_guarded = True
    advance(bot, 100)
    assert (shop.ran, texts(shop.posted)) == (["refund 1"], ["Paid"])


@pytest.mark.parametrize("shop", ["pydantic_ai"], indirect=True)
def test_the_callers_own_usage_counts_each_request_once(shop, model):
    model.script += [refund(1), says("Paid")]
    bot = shop.deploy(usage=(usage := pydantic_ai.RunUsage()))
    bot.dispatch(mention()), bot.dispatch(click(shop.posted[0].buttons["approve"]))
    assert (usage.requests, usage.total_tokens) == (2, 200)
    assert [vars(reply.usage) for reply in shop.posted] == [
        {"requests": 1, "input_tokens": 90, "output_tokens": 10}
    ] * 2


@pytest.mark.backends("postgres")
@pytest.mark.parametrize(("choice", "told"), [(None, "withdrawn"), ("deny", "not approved")])
def test_after_an_edit_the_model_knows_that_the_call_did_not_run(shop, model, choice, told):
    model.script += [refund(80), *[says("Fine")] * bool(choice), says("Hello")]
    bot = shop.deploy()
    bot.dispatch(mention("Refund 80"))
    buttons = shop.posted[0].buttons
    bot.dispatch(click(buttons[choice])) if choice else bot.thread("c").revoke(buttons["deny"])
    turns = {entry.turn_id for entry in bot.transcripts.list("web:U1")}
    bot.dispatch(mention("Edited", replaces=tuple(turns)))
    [result] = results(model.requests[-1])
    assert told in result and "Refund 80" not in str(lines(model.requests[-1]))
    assert [entry.text for entry in bot.transcripts.list("web:U1") if entry.text] == [
        "Edited",
        "Hello",
    ]


@pytest.mark.backends("postgres", "redis")
@pytest.mark.quick_for(["postgres"])
def test_stop_works_once_the_approved_tools_have_run(shop, model):
    @shop.tool
    def refund(order: int, note: str):
        if shop.thread.attempt == 1:
            raise RetryLater(50)
        return "paid"

    model.script += [calls("refund", order=1, note=""), 429]
    bot = shop.deploy()
    bot.dispatch(mention()), bot.dispatch(click(shop.posted[0].buttons["approve"]))
    assert (bot.cancel("c"), advance(bot, 60), bot.cancel("c"), advance(bot, 1000)) == (0, 1, 1, 0)
    model.script += [says("Yes")]
    bot.dispatch(mention("Paid?"))
    assert results(model.requests[-1]) == ["result: paid"]


@pytest.mark.backends("memory")
@pytest.mark.parametrize("default", [5, 5000])
def test_a_call_does_not_run_with_a_default_that_nobody_approved(shop, model, default):
    def deploy(default):
        @shop.tool
        async def refund(order: int, amount: int = default):
            shop.ran.append(amount)

        return shop.deploy()

    model.script += [calls("refund", order=1), says("Done")]
    deploy(5).dispatch(mention())
    deploy(default).dispatch(click(shop.posted[0].buttons["approve"]))
    assert shop.ran == [5] * (default == 5)
    assert shop.posted[1].text.startswith("Approved, but not run") == (default != 5)


def test_after_a_stop_that_follows_a_decision_the_request_is_cancelled(shop, model):
    model.script += [calls("refund", order=1, note=""), 529, says("Fine")]
    bot = shop.deploy()
    (
        bot.dispatch(mention("refund, then more")),
        bot.dispatch(click(shop.posted[0].buttons["approve"])),
    )
    assert bot.cancel("c") == 1
    bot.dispatch(mention("never mind"))
    assert "was cancelled" in lines(model.requests[-1])[-2]

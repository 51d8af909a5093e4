"""A run from its message to its reply, in both frameworks."""

import agents
import pytest
from django.core.exceptions import ImproperlyConfigured

from chat_state import TranscriptsConfig
from chat_state.testing import advance
from chat_state.testing.helpers import wait_until
from tests.agents.shop import IMAGE, Shop, ours_openai
from tests.support.events import click, mention, texts
from tests.support.models import calls, lines, says, thinks
from tests.support.processes import die

pytestmark = pytest.mark.backends("postgres", "redis")


def test_history_has_tool_calls_and_every_speaker(shop, model):
    model.script += [calls("look_up", order=1), says("It was sent"), says("Yes")]
    bot = shop.deploy()
    bot.dispatch(mention("Where is it?")), bot.dispatch(mention("Really?", actor="U2"))
    first, call, result, *rest = lines(model.requests[-1])
    assert (first, call) == ("user: Where is it?", "call look_up")
    assert result == lines(model.requests[1])[-1] and "19.90" in result and "2030" in result
    assert rest[::2] == ["assistant: It was sent", "user: U2: Really?"] and "U1" in rest[1]
    assert texts(shop.posted) == ["It was sent", "Yes"]
    assert "look_up" in str(bot.export_user("web:U1")["transcripts"][1]["data"])


def test_a_rerun_repeats_no_history_no_model_call_and_no_tool(shop, model):
    both = [calls("look_up", order=-1), calls("look_up", order=2)]
    model.script += [both, 529, says("Done"), says("Fine")]
    shop.failures, bot = 2, shop.deploy()
    bot.dispatch(mention("a")), advance(bot, 100)
    assert (sorted(shop.ran), len(model.requests)) == (["look_up -1", "look_up 2"], 3)
    assert sorted(lines(model.requests[1])) == sorted(lines(model.requests[2]))
    entries = [(entry.role, entry.text) for entry in bot.transcripts.list("web:U1")]
    assert entries == [("user", "a"), *[("tool", "")] * 3, ("assistant", "Done")]
    assert texts(shop.posted) == ["Done"]


def test_a_killed_worker_repeats_no_request_and_no_call_that_had_completed(
    shop, model, children, tape
):
    @shop.tool
    def book(day: int):
        if day == 2 and shop.thread.attempt == 1:
            die()
        tape.add("book", day)

    model.script += [calls("book", day=1), calls("book", day=2), says("Booked")]
    bot = shop.deploy(lock_ttl=1)
    assert children.fork(lambda: bot.dispatch(mention())).was_killed()
    wait_until(lambda: bot.resume() and shop.posted)
    assert (tape.read(), len(model.requests)) == ([["book", 1], ["book", 2]], 3)
    assert [entry.role for entry in bot.transcripts.list("web:U1")] == [
        "user",
        *["tool"] * 4,
        "assistant",
    ]


def test_retry_after_names_the_pause(shop, model):
    model.script += [429, says("Here")]
    bot = shop.deploy()
    bot.dispatch(mention())
    assert (advance(bot, 450), advance(bot, 50), texts(shop.posted)) == (0, 1, ["Here"])


@pytest.mark.parametrize("failures", [0, 1])
@pytest.mark.parametrize("choice", ["approve", "deny", "timeout"])
@pytest.mark.quick_for(["postgres", 1], ["redis", 0, "approve"])
def test_a_tool_runs_once_as_shown_and_only_if_approved(shop, model, choice, failures):
    both = [calls("look_up", order=1), calls("refund", order=42, note="é\u202e")]
    model.script += [both, says("Hello"), says("Settled"), says("Bye")]
    terms = {"approval": {"timeout": 1000, "allowed": ["boss"]}}
    shop.failures, bot = failures, shop.deploy(**terms)
    bot.dispatch(mention("Refund 42")), bot.dispatch(mention("Hi")), advance(bot, 100)
    asked = shop.posted[0]
    assert asked.text == 'May I go ahead with refund (order: 42, note: "é\\u202e")?'
    bot = shop.deploy(**terms)
    for _ in range(2 * (choice != "timeout")):
        bot.dispatch(click(asked.buttons[choice], actor="boss"))
    advance(bot, 5000), bot.dispatch(mention("Thanks")), advance(bot, 100)
    assert shop.ran == ["look_up 1", *["refund 42"] * (choice == "approve")]
    assert texts(shop.posted[1:]) == ["Hello", "Settled", "Bye"]
    results = [line for line in lines(model.requests[-1]) if line.startswith("result")]
    assert len(results) == 2 and ("paid" if choice == "approve" else "not approved") in str(results)


def test_two_approvals_in_one_run_and_a_denial_that_outlives_the_guard(shop, model):
    model.script += [
        calls("refund", order=1, note=""),
        calls("refund", order=2, note=""),
        says("Ok"),
    ]
    bot = shop.deploy()
    bot.dispatch(mention()), bot.dispatch(click(shop.posted[0].buttons["approve"]))
    shop.is_guarded = False
    bot.dispatch(click(shop.posted[1].buttons["deny"]))
    assert (shop.ran, shop.posted[-1].text) == (["refund 1"], "Ok")


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("limit", ["window", "cap"])
@pytest.mark.quick_for(["postgres", "window"], ["redis", "cap", 2])
def test_no_window_cap_or_erasure_parts_a_call_from_its_result(shop, model, limit, size):
    bot = (
        shop.deploy(history=size)
        if limit == "window"
        else shop.deploy(TranscriptsConfig(max_per_user=size))
    )
    for number, actor in enumerate(["U1", "U2", "U1", "U1"]):
        model.script += [calls("look_up", order=number), says("Found")]
        bot.erase_user("web:U2" if number == 3 else "nobody")
        bot.dispatch(mention(str(number), actor=actor))
    assert (len(shop.posted), len(model.requests)) == (4, 8)
    assert "U2" not in str(model.requests[-1])


def test_images_reach_the_model_in_their_own_turn_and_are_named_later(shop, model):
    model.script += [calls("photo"), says("Alike"), says("Yes")]
    link = "https://files.example/cat.png?signature=secret"
    shop.deploy(prompt=[shop.image(), shop.image(link)]).dispatch(mention("", id="1"))
    shop.deploy().dispatch(mention("Sure?"))
    assert [str(request["input"]).count(IMAGE) for request in model.requests] == [1, 2, 0]
    last = str(model.requests[-1]["input"])
    assert (last.count("not attached"), "cat.png" in last, "signature" in last) == (3, True, False)


@pytest.mark.parametrize("shop", ["openai_agents"], indirect=True)
def test_an_approval_after_a_handoff(shop, model):
    model.script += [calls("transfer_to_billing"), calls("refund", order=1, note=""), says("Ok")]
    bot = shop.deploy()
    bot.dispatch(mention()), bot.dispatch(click(shop.posted[0].buttons["approve"]))
    assert (shop.ran, shop.posted[-1].text, len(model.requests)) == (["refund 1"], "Ok", 3)


def test_it_names_the_transcripts_that_it_needs(shop, make_channel):
    bot = make_channel()

    @bot.on_message
    async def answer(thread, message):
        await shop.framework.run(thread, shop.agent(), message)

    with pytest.raises(ImproperlyConfigured, match="TranscriptsConfig"):
        bot.dispatch(mention())


def test_the_session(make_bot, model):
    bot, seen = make_bot(transcripts=TranscriptsConfig()), []
    model.script += [calls("look_up", order=1), says("Sent"), says("Yes")]

    @bot.on_message
    async def answer(thread, message):
        session = ours_openai.Session(thread)
        await agents.Runner.run(Shop(ours_openai, None).agent(), message.text, session=session)
        if message.text == "b":
            seen.append(len(await session.get_items(4)))
            seen.append((await session.pop_item())["role"])
            seen.append(lines({"input": await session.get_items()})[-1])
            await session.clear_session()
            seen.append(await session.get_items())

    bot.dispatch(mention("a")), bot.dispatch(mention("b"))
    first, call, _, *rest = lines(model.requests[-1])
    assert [first, call, *rest] == ["user: a", "call look_up", "assistant: Sent", "user: b"]
    assert seen == [3, "assistant", "user: b", []]


def test_the_session_leaves_no_reasoning_without_its_call_and_takes_settings(make_bot, model):
    bot, seen = make_bot(transcripts=TranscriptsConfig()), []
    later = calls("research") | {"async": True}

    @bot.on_message
    async def answer(thread, message):
        session = ours_openai.Session(thread)
        result = {"type": "function_call_output", "call_id": (call := calls("a"))["call_id"]}
        await session.add_items([later, thinks(), call, result | {"output": "done"}])
        await session.pop_item()
        seen.append(await session.get_items())
        limited = ours_openai.Session(thread, session_settings=agents.SessionSettings(limit=1))
        seen.append(await limited.get_items())

    bot.dispatch(mention("a"))
    assert seen == [[{"role": "user", "content": "a"}, later], [later]]

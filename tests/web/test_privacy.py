"""No route gives a tool's arguments or result, or the model's reasoning, unless allowed."""

import asyncio
import json
import threading

import pytest
from cryptography.fernet import Fernet

from chat_state import Click, models
from chat_state.contrib.pages import feed
from chat_state.contrib.pages.following import FAILED, RECONNECT
from chat_state.runtime.effects.entries import REPLY_VIEW
from chat_state.testing.helpers import wait_until
from tests.support.models import Slow, calls, says, thinks
from tests.web.conftest import by_header
from tests.web.pages import events, said, urlconf

agents = pytest.importorskip("agents")
pytest.importorskip("pydantic_ai")
from tests.agents.shop import FRAMEWORKS, Shop  # noqa: E402

agents.set_tracing_disabled(True)
pytestmark = pytest.mark.backends("postgres")
ARGUMENT, RESULT, THOUGHT, NOTE = MARKERS = "argmark", "resultmark", "thoughtmark", "notemark"
RUN = {"threadId": "c", "runId": "r"}


@pytest.fixture(params=FRAMEWORKS)
def shop(request, model):
    shop = Shop(FRAMEWORKS[request.param], None)

    @shop.tool
    async def look_up(name: str):
        return {"internal": RESULT}

    return shop


@pytest.fixture
def deploy(shop, make_site):
    def deploy(way="stream", urls=None, **options):
        bot = make_site(urls)

        @bot.on_message
        @bot.on_action("agent")
        async def answer(thread, event):
            if way == "stream":
                await thread.areply(shop.framework.stream(thread, shop.agent(), event, **options))
            else:
                reply = await shop.framework.run(thread, shop.agent(), event, **options)
                await thread.areply(reply.text, buttons=reply.buttons, markdown=True)

        return bot

    return deploy


def looks_up():
    return [
        thinks(f"{THOUGHT} one", "and two"),
        says("Let me see."),
        calls("look_up", name=ARGUMENT),
    ]


def open_all(user):
    """A stream of each protocol, which has begun."""
    responses = [user.get("stream"), user.post("ag-ui/agent/default/connect", RUN)]
    streams = [events(response) for response in responses]
    return [(next(stream), stream) for stream in streams]


def routes(user):
    """All that each route gives, once the answer has ended."""
    streams = [[first, *rest] for first, rest in open_all(user)]
    return [json.dumps(each) for each in (*streams, user.get().json(), user.page())]


def markers_in(*given):
    return {marker for marker in MARKERS if marker in json.dumps(given, default=list)}


def joined(stream, kind):
    return "".join(event["delta"] for event in stream if event["type"] == kind)


@pytest.mark.parametrize("way", ["stream", "run"])
def test_nothing_is_sent_through_a_retry_a_stop_and_a_failure(deploy, model, ann, way, settings):
    bot, seen = deploy(way), []
    for name, ending in [("retry", [500, says("Done")]), ("failure", [401]), ("stop", [])]:
        reached, go_on = threading.Event(), threading.Event()

        def held(reached=reached, go_on=go_on, ending=ending):
            reached.set(), go_on.wait(60)
            return ending[0] if ending else says("Too late")

        model.script[:] = [looks_up(), held, *ending[1:]]
        live = events(ann.ai(said(name)))
        assert reached.wait(60)
        seen += [ann.page(), ann.get().json(), *open_all(ann), live]
        if name == "stop":
            assert ann.post("ai/c/stop").json() == {"stopped": 1}
        go_on.set()
        seen = [json.dumps(seen, default=list), *routes(ann)]
        wait_until(lambda: not list(bot.setup.turns.busy(bot.scope)))
    assert (markers_in(seen), "Done" in str(seen), FAILED in str(seen)) == (set(), True, True)
    if way == "run":
        return
    assert all("look_up" in each for each in routes(ann))
    for urls, shown in [
        ({"show_tools": ["refund"]}, set()),
        ({"show_tools": ["look_up"]}, {ARGUMENT, RESULT}),
        ({"show_reasoning": True}, {THOUGHT}),
    ]:
        settings.ROOT_URLCONF = urlconf(bot, identify=by_header, **urls)
        assert [*map(markers_in, routes(ann))] == [shown] * 4


def test_an_approved_call_shows_as_done_if_its_turn_then_fails(deploy, model, ann):
    bot = deploy()
    model.script += [calls("refund", order=1, note=""), 401]
    [*events(ann.ai(said("a")))], [*events(ann.decide(True))]
    wait_until(bot.failed)
    [_, answer] = ann.get().json()
    [call] = (part for part in answer["parts"] if part["type"] == "tool-refund")
    assert (call["state"], answer["metadata"]["state"]) == ("output-available", "failed")
    assert str(ann.page()).count("'key': 'bot:") == 1


@pytest.mark.parametrize("way", ["stream", "run"])
@pytest.mark.parametrize("asked", ["ann", "boss"])
def test_only_who_is_asked_to_approve_a_call_sees_its_arguments(deploy, model, ann, way, asked):
    bot = deploy(way, approval={"allowed": [asked]})
    note = f'"}}) {NOTE} [x] \\'
    both = [calls("refund", order=1, note=note), calls("refund", order=2, note=note)]
    model.script += [looks_up(), both, says("Paid")]
    live, shown = [*events(ann.ai(said("Refund")))], {NOTE} if asked == "ann" else set()
    assert [*map(markers_in, [live, *routes(ann)])] == [shown] * 5
    assert RECONNECT not in str(live)
    if asked == "boss":
        assert ann.history()[-1].endswith("May I go ahead with refund and refund?")
    elif way == "stream":
        inputs = [event["input"] for event in live if event["type"] == "tool-input-available"]
        assert inputs[-1] == {"order": 2, "note": note}
    token = ann.page()["changed"][-1]["buttons"][0]["token"]
    bot.dispatch(Click(id="1", conversation=ann.key, token=token, actor=asked))
    wait_until(lambda: ann.history()[-1].endswith("Paid"))
    assert markers_in(routes(ann)) == shown
    assert '"paid"' not in routes(ann)[2]


@pytest.mark.parametrize("way", ["stream", "run"])
@pytest.mark.parametrize("shop", ["openai_agents"], indirect=True)
@pytest.mark.parametrize("arguments", [f'{{"order": 1, "note": "{NOTE}"', f'["{NOTE}"]'])
def test_arguments_that_are_no_object_are_hidden_too(deploy, model, ann, way, arguments):
    deploy(way, approval={"allowed": ["boss"]})
    model.script += [calls("refund") | {"arguments": arguments}, says("Oops")]
    assert markers_in([*events(ann.ai(said("Refund")))], routes(ann)) == set()


@pytest.mark.parametrize("way", ["stream", "run"])
@pytest.mark.parametrize("asked", ["ann", "boss"])
def test_only_who_is_asked_reads_a_question_in_the_sites_words(deploy, model, ann, way, asked):
    deploy(way, approval={"allowed": [asked]}, ask=lambda calls: calls[0].arguments["note"])
    model.script.append(calls("refund", order=1, note=NOTE))
    [*events(ann.ai(said("Refund")))]
    assert ann.history()[-1] == (NOTE if asked == "ann" else "May I go ahead with refund?")


def test_a_question_that_the_handler_has_added_to_outlives_its_approval_hidden(
    shop, make_site, model, ann
):
    bot = make_site()

    @bot.on_message
    @bot.on_action("agent")
    async def answer(thread, event):
        reply = await shop.framework.run(thread, shop.agent(), event, approval={"allowed": ["b"]})
        await thread.areply(f"Boss! {reply.text}", buttons=reply.buttons)

    model.script.append(calls("refund", order=1, note=NOTE))
    assert markers_in([*events(ann.ai(said("Refund")))]) == set()
    models.Action.objects.using(bot.store.using).all().delete()
    assert markers_in(routes(ann)) == set()
    assert ann.history()[-1].endswith("May I go ahead with refund?")


@pytest.mark.parametrize("start", ["", "Boss! "])
@pytest.mark.parametrize("asked", ["ann", "boss"])
def test_only_who_is_asked_reads_a_question_beside_another_button(
    shop, make_site, model, ann, asked, start
):
    bot = make_site()

    @bot.on_message
    @bot.on_action("agent")
    async def answer(thread, event):
        reply = await shop.framework.run(thread, shop.agent(), event, approval={"allowed": [asked]})
        buttons = {"Details": await thread.acallback("more", 1)} | reply.buttons
        await thread.areply(start + reply.text, buttons=buttons)

    model.script.append(calls("refund", order=1, note=NOTE))
    [*events(ann.ai(said("Refund")))]
    assert markers_in(routes(ann)) == ({NOTE} if asked == "ann" else set())
    models.Action.objects.using(bot.store.using).all().delete()
    assert markers_in(routes(ann)) == set()


def test_an_ag_ui_call_gets_its_arguments_once_when_it_is_asked_about(
    deploy, shop, model, ann, gate
):
    @shop.tool
    def photo():
        gate.wait()

    deploy()
    model.script.append([calls("photo"), calls("refund", order=1, note=NOTE)])
    message = {"id": "1", "role": "user", "content": "Refund"}
    stream = events(ann.post("ag-ui", RUN | {"messages": [message]}))
    call = next(event for event in stream if event.get("toolCallName") == "refund")["toolCallId"]
    gate.open()
    own = [event for event in stream if event.get("toolCallId") == call]
    assert [event["type"] for event in own] == ["TOOL_CALL_ARGS", "TOOL_CALL_END"]
    assert json.loads(own[0]["delta"]) == {"order": 1, "note": NOTE}


def test_a_call_that_was_approved_and_not_run_is_only_named(deploy, shop, model, ann):
    bot = deploy(approval={"allowed": ["boss"]})
    model.script += [calls("refund", order=1, note=NOTE), says("Sorry")]
    [*events(ann.ai(said("Refund")))]
    shop.tools["refund"] = None
    token = ann.page()["changed"][-1]["buttons"][0]["token"]
    bot.dispatch(Click(id="1", conversation=ann.key, token=token, actor="boss"))
    wait_until(lambda: ann.history()[-1].endswith("no longer takes it: refund"))
    assert markers_in(routes(ann)) == set()


@pytest.mark.parametrize("arguments", [{"note": NOTE}, [NOTE], NOTE])
def test_what_release_0_3_0_stored_opens_and_is_filtered(make_site, ann, arguments):
    bot = make_site(delivery="inline")
    tool = ["1", "look_up", {"name": ARGUMENT}, 0, "done", RESULT]
    shown = {
        "id": "a",
        "is_markdown": True,
        "tools": [tool],
        "choices": [],
        "labels": {},
        "tokens": [],
    }
    warning = "Approved, but not run, as its tool no longer takes it: refund"
    text = f"{warning}({json.dumps(arguments)})"
    bot.on_message(lambda thread, message: thread.transcript.append(text, data={REPLY_VIEW: shown}))
    ann.send("Hi")
    assert (markers_in(routes(ann)), ann.history()) == (set(), ["Hi", f"{warning}(…)"])


def test_reasoning_is_sent_live_and_in_history_and_is_encrypted_and_erased(
    deploy, model, ann, gate, settings, monkeypatch, raw
):
    monkeypatch.setattr(feed, "hear_piece", lambda *piece: None)  # As in another process.
    settings.CHAT_STATE_ENCRYPTION_KEYS = [Fernet.generate_key()]
    of_other_tests = [*map(raw().count, MARKERS)]
    bot, first = deploy(urls={"show_reasoning": True}), f"{THOUGHT} one\n\nand two"
    last = Slow(
        thinks("Now I know"), says("It is sent"), between=lambda w: w != "It" or gate.wait()
    )
    model.script += [looks_up(), 500, last]  # The rerun has the first thought from its record.
    ann.send("Hi")
    wait_until(lambda: ann.page()["changed"][-1].get("reasoning") == f"{first}\n\nNow I know")
    assert [*map(raw().count, MARKERS)] == of_other_tests
    ai, ag_ui = (stream for _, stream in open_all(ann))
    gate.open()
    ai, ag_ui = [*ai], [*ag_ui]
    assert joined(ai, "reasoning-delta") == f"{first}Now I know"
    assert joined(ag_ui, "REASONING_MESSAGE_CONTENT") == f"{first}Now I know"
    assert [(part["type"], part.get("text")) for part in ann.get().json()[-1]["parts"]] == [
        *[("reasoning", first), ("text", "Let me see."), ("tool-look_up", None)],
        *[("reasoning", "Now I know"), ("text", "\n\nIt is sent")],
    ]
    assert [*map(raw().count, MARKERS)] == of_other_tests
    bot.erase_user("web:ann")
    assert markers_in(ann.get().json(), ann.page(), bot.export_user("web:ann")) == set()


@pytest.mark.parametrize("ending", ["passes", "trips", "stop"])
def test_a_page_gets_no_words_before_a_guardrail_has_passed_them(
    deploy, shop, model, ann, gate, ending
):
    reached = threading.Event()

    async def passes(output):
        reached.set()
        await asyncio.to_thread(gate.wait)
        return ending != "trips"

    shop.guard(passes)
    deploy(urls={"show_reasoning": True})
    model.script += [looks_up(), [thinks(THOUGHT), says("The answer")]]
    live = events(ann.ai(said("Hi")))
    assert reached.wait(60)
    assert "look_up" in (page := str(ann.page())) and "answer" not in page
    if ending == "stop":
        ann.post("ai/c/stop")
    gate.open()
    live, expected = [*live], "The answer" if ending == "passes" else ""
    assert joined(live, "text-delta") == "".join(ann.history()[1:]) == expected
    assert markers_in(live, routes(ann)) == set()

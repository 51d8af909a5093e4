"""An agent in a web chat: its files, its parts, and the tools of the user's browser."""

import asyncio
import json
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connections
from langgraph.types import interrupt
from pydantic import BaseModel
from pydantic_ai import ModelRetry

from chat_state import Card, File, Outlet, Retry, Source, ToolCall, TranscriptsConfig
from chat_state.exceptions import PlatformUnavailable, StoreUnavailable
from chat_state.testing import advance, capture_replies
from chat_state.testing.helpers import wait_until
from tests.agents.shop import IMAGE, PIXELS, not_a_graph
from tests.support.events import mention, staff_reply
from tests.support.models import Slow, calls, lines, says
from tests.web.pages import User, events, said, urlconf

pytestmark = pytest.mark.backends("postgres")
WHERE = {"description": "The page.", "parameters": {"type": "object", "properties": {}}}
TOOLS = {"where": WHERE, "not_allowed": WHERE}
TABLE = "Name;Straße;Preis\r\nJürgen Müller;Hauptstraße 5;12,50 €\r\n"


@pytest.fixture
def ann():
    return User()


@pytest.fixture
def deploy(shop, make_bot, settings):
    def deploy(show_tools=True, instead=(), debounce=None, preface="", is_streamed=True, **options):
        bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(delay=10), debounce=debounce)
        identify = {"identify": lambda request: request.headers["X-User"]}
        settings.ROOT_URLCONF, settings.MIDDLEWARE = (
            urlconf(bot, show_tools=show_tools, **identify),
            [],
        )

        @bot.on_message
        @bot.on_action("agent")
        async def answer(thread, event):
            shop.thread = thread
            if preface and not hasattr(event, "text"):
                await thread.areply(preface)
            if (text := getattr(event, "text", None)) in instead:
                return await thread.areply(instead[text]())
            if not is_streamed:
                reply = await shop.framework.run(thread, shop.agent(), event)
                return await thread.areply(reply.text, buttons=reply.buttons)
            return await thread.areply(
                shop.framework.stream(thread, shop.agent(), event, **options)
            )

        return bot

    return deploy


def last_parts(user):
    return user.get().json()[-1]["parts"]


# Files


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        *((TABLE, each) for each in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        ("nombre,año\r\nJosé Muñoz,2020\r\n", "cp1252"),
        ("имя;город\r\nИван Петров;Москва\r\n", "cp1251"),
        ("名前,住所\r\n山田太郎,東京都です\r\n", "cp932"),
    ],
)
def test_a_text_file_is_read_however_it_was_saved(deploy, ann, model, words, encoding):
    deploy(), model.script.append(says("Read"))
    ann.send(
        "a", files=[ann.upload(words.encode(encoding), "t.csv", "application/vnd.ms-excel").json()]
    )
    file, said = lines(model.requests[0])
    assert file.endswith(f"Its text follows.]\n{words}") and said == "user: a"


def test_earlier_files_come_again_while_they_fit_and_go_with_their_message(deploy, ann, model, raw):
    def ask(words, *files):
        model.script.append(says("Yes"))
        ann.send(words, files=[ann.upload(*file).json() for file in files])
        return "\n".join(lines(model.requests[-1]))

    bot = deploy(history_size=20_000)
    ask(
        "a", (b"old " * 2500, "old.txt"), (PIXELS, "p.jpg", "image/jpeg"), (b"\0\1\2" * 99, "b.bin")
    )
    told = ask("b", (b"new " * 3000, "new.txt"))
    assert ("old " * 2500 in told, IMAGE in told, "Only text, images and PDFs" in told) == (
        True,
    ) * 3
    told = ask("c")
    assert (
        "new " * 3000 in told,
        "It had 10,000 characters" in told,
        "no longer fits" in told,
    ) == (
        True,
        True,
        True,
    )
    assert "It had 30,000 characters" in ask("d", (b"x" * 30_000, "long.txt"))
    bot.delete_message(ann.key, "b")
    assert "new new" not in ask("e") + raw() and b64encode(b"new " * 3).decode() not in raw()


def test_a_platforms_file_comes_again_too(deploy, model):
    bot, file = deploy(), File(name="a.txt", media_type="text/plain", reference="F1")
    model.script += [says("Yes"), says("Yes")]
    with capture_replies(bot, files={"a.txt": b"the words"}):
        bot.dispatch(mention("", id="1", files=[file])), bot.dispatch(mention("Again"))
    assert [str(each).count("the words") for each in model.requests] == [1, 1]


# Parts


def test_a_tools_card_a_failure_and_citations_are_shown_also_after_a_rerun(
    deploy, shop, ann, model
):
    @shop.tool
    def track():
        shop.ran.append("track")
        for step in (1, 2):
            shop.thread.show(Card("parcel", step, id="p"))

    bot, answer = deploy(), says("Sent")
    cited = {"type": "url_citation", "title": "T", "start_index": 0, "end_index": 4}
    answer["content"][0]["annotations"] = [
        cited | {"url": u} for u in ("https://a.test", "ftp://a")
    ]
    model.script += [calls("track"), calls("look_up", order=-1), 529, answer]
    ann.send("a"), advance(bot, 60)
    _, card, failed, _, source = last_parts(ann)
    assert (card["data"], failed["state"], shop.ran) == (2, "output-error", ["track", "look_up -1"])
    assert ("No such order" in failed["errorText"] or shop.is_openai, source["url"]) == (
        True,
        "https://a.test",
    )
    assert bot.transcripts.list("web:ann")[-1].parts[-2:] == ["Sent", Source("https://a.test", "T")]


def send_and_stop(ann, words, gate):
    """Sends "a", and stops its answer once the page shows these words."""
    with ThreadPoolExecutor() as other_tab:
        sent = other_tab.submit(lambda: (ann.send("a"), connections.close_all()))
        wait_until(lambda: words in str(ann.page()))
        assert ann.post("ai/c/stop").json() == {"stopped": 1}
        gate.open(), sent.result()


def test_after_a_stop_the_model_is_told_its_words_once(deploy, ann, model, gate):
    deploy()
    first, second = [says("Let me see."), calls("look_up", order=1)], says("It is on its way")
    model.script += [first, Slow(second, between=lambda w: (w == " is" and gate.wait()) or None)]
    model.script.append(says("Fine"))
    send_and_stop(ann, "It is", gate), ann.send("b")
    assert ann.history() == ["a", "Let me see.\n\nIt is", "b", "Fine"]
    told = [line for line in lines(model.requests[-1]) if line.startswith("assistant")]
    assert told[:2] == ["assistant: Let me see.", "assistant: It is"]


def test_after_a_stop_it_is_told_all_words_of_the_handlers_own_stream(deploy, ann, model, gate):
    def own():
        yield from ("Your code is 777. ", ToolCall("1", "look_up", result="x"), "It is")
        gate.wait()

    deploy(instead={"a": own}), model.script.append(says("Fine"))
    send_and_stop(ann, "It is", gate), ann.send("b")
    assert "assistant: Your code is 777. It is" in lines(model.requests[-1])


def test_a_stop_before_any_words_leaves_the_calls_on_the_page(deploy, ann, model, gate):
    deploy()
    model.script += [calls("look_up", order=1), lambda: gate.wait() or says("Too late")]
    send_and_stop(ann, "19.90", gate)
    assert [part["state"] for part in last_parts(ann) if "toolCallId" in part] == [
        "output-available"
    ]


def test_regenerate_tells_the_model_that_its_calls_have_run(deploy, ann, model):
    deploy()
    model.script += [calls("look_up", order=1), says("A"), says("B"), says("C")]
    [*events(ann.ai(said("a")))], [*events(ann.ai(said("a"), trigger="regenerate-message"))]
    *_, result, remark, message = lines(model.requests[-1])
    assert ("19.90" in result, "have run" in remark, message) == (True, True, "user: a")


def short(request):
    """A request's lines after the first, with a result and the remark on replaced calls named."""
    return [
        "remark" if "have run" in line else "result" if line.startswith("result") else line
        for line in lines(request)[1:]
    ]


@pytest.mark.parametrize("then", ["again", "next message", "click", "retry"])
def test_the_remark_on_replaced_calls_stays_with_them(deploy, ann, model, then):
    bot = deploy()
    second = {"click": calls("refund", order=1, note=""), "retry": 529}.get(then, says("B"))
    model.script += [calls("look_up", order=1), says("A"), second, says("C")]
    ann.send("a"), ann.send("a", again=True)
    {
        "again": lambda: ann.send("a", again=True),
        "next message": lambda: ann.send("b"),
        "click": lambda: ann.decide(True).close(),
        "retry": lambda: advance(bot, 60),
    }[then]()
    assert short(model.requests[-1])[:4] == ["call look_up", "result", "remark", "user: a"]
    assert not model.script


def test_one_remark_follows_the_calls_from_before_and_after_a_click(deploy, ann, model):
    deploy()
    model.script += [calls("refund", order=1, note=""), calls("look_up", order=1)]
    model.script += [says("A"), says("B")]
    ann.send("a"), ann.decide(True).close()
    [*events(ann.ai(said("a"), trigger="regenerate-message"))]
    made = ["call refund", "result", "call look_up", "result"]
    assert short(model.requests[-1]) == [*made, "remark", "user: a"]


def test_regenerate_after_a_burst_has_the_remark_too(deploy, ann, model):
    bot = deploy(debounce=30)
    model.script += [calls("look_up", order=1), says("A"), says("B")]
    ann.send("a"), ann.send("b"), advance(bot, 60)
    ann.send("b", again=True), advance(bot, 60)
    assert short(model.requests[-1]) == ["call look_up", "result", "remark", "user: b"]


def test_regenerate_says_nothing_of_another_turns_calls(deploy, shop, ann, model):
    async def passes(output):
        return output != "Bad"

    shop.guard(passes), deploy()
    model.script += [calls("look_up", order=1), says("Bad"), says("B"), says("C")]
    ann.send("a"), ann.send("b"), ann.send("b", again=True)
    assert lines(model.requests[-1]) == lines(model.requests[-2]) and not model.script


def test_a_structured_output_is_a_card(deploy, shop, ann, model):
    class Order(BaseModel):
        number: int

    shop.options["response_format" if shop.is_graph else "output_type"] = Order
    is_text = shop.is_openai or shop.is_graph
    model.script.append(says('{"number": 7}') if is_text else calls("final_result", number=7))
    deploy(), ann.send("a")
    assert [p["data"] for p in last_parts(ann) if p["type"] == "data-output"] == [{"number": 7}]


# Decisions


def approve_only(message, *orders, **more):
    for part in (each for each in message["parts"] if "approval" in each):
        part["state"] = "approval-responded"
        part["approval"] |= {"approved": part["input"]["order"] in orders, **more}


def test_calls_are_decided_one_by_one_and_a_reason_reaches_the_model(deploy, shop, ann, model):
    bot = deploy()
    model.script += [[calls("refund", order=n, note="") for n in (1, 2)], 529, says("Half")]
    ann.send("a")
    message = ann.get().json()[-1]
    approve_only(message, 1, reason="Too late")
    ann.ai(message, messageId=message["id"]).close(), advance(bot, 60)
    paid, denied = lines(model.requests[-1])[-2:]
    assert (shop.ran, paid) == (["refund 1"], "result: paid") and "Too late" in denied
    states = [part["state"] for part in last_parts(ann) if part["type"] == "tool-refund"]
    assert states == ["output-available", "output-denied"]


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_second_tab_that_decides_calls_otherwise_is_refused(deploy, shop, ann, model, has_ended):
    def approve(*orders):
        approve_only(message, *orders)
        (response := ann.ai(message, messageId=message["id"])).close()
        return response.status_code

    bot = deploy()
    model.script += [[calls("refund", order=n, note="") for n in (1, 2)], 529, says("Half")]
    ann.send("a")
    message = ann.get().json()[-1]
    assert approve(1) == 200
    advance(bot, 60 * has_ended)
    assert [approve(2), approve(1, 2), approve(), approve(1)] == [409, 409, 409, 200]
    advance(bot, 60)
    assert shop.ran == ["refund 1"]


# The client's own tools


def give(user, **outcome):
    """As useChat does: the result for the client's call, and a denial for any other."""
    message = user.get().json()[-1]
    for part in message["parts"]:
        if part.get("providerExecuted") is False:
            part.update(outcome)
        elif part.get("state") == "approval-requested":
            part["state"], part["approval"]["approved"] = "approval-responded", False
    return message, [*events(user.ai(message))]


@not_a_graph
def test_a_call_waits_for_the_browser_and_the_first_result_counts(deploy, ann, model):
    bot = deploy(client_tools=["where"], approval={"allowed": ["manager"]})
    model.script += [calls("where"), 529, says("On orders")]
    [asked] = (e for e in events(ann.ai(said("a"), tools=TOOLS)) if e["type"].startswith("tool"))
    assert (asked["type"], asked["providerExecuted"]) == ("tool-input-available", False)
    assert [t["name"] for t in model.requests[0]["tools"] if t["name"] in TOOLS] == ["where"]
    assert not any(item.get("buttons") for item in ann.page()["changed"])
    message = ann.get().json()[-1]
    message["parts"][0] |= {"state": "output-available", "output": "orders"}
    assert User("bob").ai(message).status_code == 404
    ann.ai(message).close(), advance(bot, 60)
    message["parts"][0]["output"] = "other"
    assert [e["output"] for e in events(ann.ai(message)) if "output" in e] == ["orders"]
    assert (lines(model.requests[-1])[-1], ann.history()) == ("result: orders", ["a", "On orders"])


@not_a_graph
def test_its_error_reaches_the_model_beside_a_denial(deploy, shop, ann, model):
    deploy(client_tools=["where"])
    model.script += [[calls("where"), calls("refund", order=1, note="n")], says("No")]
    ann.ai(said("a"), tools=TOOLS).close()
    assert ann.history()[-1] == "May I go ahead with refund (order: 1, note: n)?"
    give(ann, state="output-error", errorText="No page")
    told = str(lines(model.requests[-1])[-2:])
    assert ("No page" in told, "not approved" in told, shop.ran) == (True, True, [])


@not_a_graph
def test_the_model_is_told_when_no_result_comes(deploy, ann, model):
    bot = deploy(client_tools=["where"], approval={"timeout": 60})
    model.script += [calls("where"), says("I cannot tell")]
    ann.ai(said("a"), tools=TOOLS).close(), advance(bot, 61)
    assert "gave no result" in lines(model.requests[-1])[-1]
    assert '"providerExecuted": false' not in json.dumps(ann.get().json())


@not_a_graph
def test_none_is_offered_unless_the_handler_allows_it(deploy, ann, model):
    deploy(), model.script.append(says("Hi")), ann.ai(said("a"), tools=TOOLS).close()
    assert "The page." not in str(model.requests)


@not_a_graph
def test_half_an_emoji_from_the_browser_breaks_no_turn(deploy, ann, model):
    deploy(client_tools=["where"])
    model.script += [calls("where"), says("One"), says("Two")]
    ann.ai(said("a \ud83d", "a"), tools={"where": WHERE | {"description": "\ud83d"}}).close()
    give(ann, state="output-available", output={"title \ud83d": ["\ud83d"]}), ann.send("b")
    assert ann.history()[1:] == ["One", "b", "Two"]


@not_a_graph
def test_a_call_of_the_browser_withdraws_no_approval(deploy, ann, model):
    deploy(client_tools=["where"])
    model.script += [calls("refund", order=1, note="n"), calls("where"), says("Hi")]
    ann.send("a"), ann.ai(said("b"), tools=TOOLS).close(), ann.send("c")
    assert ann.get().json()[1]["parts"][0]["state"] == "approval-requested"
    assert "waits for the user's browser" in lines(model.requests[-1])[5]


@not_a_graph
def test_a_run_has_its_file_after_an_approval_too(deploy, ann, model):
    deploy(history_size=20_000)
    model.script += [calls("refund", order=1, note="n"), says("Done")]
    ann.send("a", files=[ann.upload(b"x" * 24_000).json()]), ann.decide(True).close()
    assert lines(model.requests[1])[:2] == lines(model.requests[0])


@not_a_graph
def test_a_request_downloads_at_most_20_files_and_outlasts_an_old_ones_outage(deploy, model):
    class Platform(Outlet):
        def post(self, part):
            posted.append(part.text)

        def download(self, file):
            fetched.append(file.name)
            if file.name in down:
                raise PlatformUnavailable("Down")
            return [b"words" if file.name == "text" else b"\0\1\2" * 99]

    def send(number, *names, **details):
        model.script.append(says("Yes")), fetched.clear()
        files = [File(name=name, reference=name, **details) for name in names]
        bot.dispatch(mention(f"m{number}", files=files))

    bot, posted, fetched, down = deploy(), [], [], []
    bot.add_outlet("", Platform)
    send(0, *["binary"] * 15), send(1, *["binary"] * 15), send(2, "text")
    send(3, "film", "film", media_type="video/mp4", size=11 * 2**20)
    assert (fetched, "words" in str(model.requests[-1])) == (["text", *["binary"] * 19], True)
    down.append("text"), send(4), advance(bot, 300)
    assert len(posted) == 5


def test_staff_approve_a_call_and_the_agent_is_told_what_they_wrote(deploy, shop, ann, model):
    bot = deploy(show_tools=False, approval={"allowed": "staff"})
    model.script += [calls("refund", order=1, note="private"), says("Paid"), says("Fine")]
    asked = [*events(ann.ai(said("a")))]
    shown = json.dumps([asked, ann.get().json(), ann.page()])
    assert "staff have been asked" in shown and "approval-request" not in shown
    assert "cs_" not in shown and "private" not in shown
    [approval] = bot.approvals()
    assert "order: 1" in approval.question and not shop.ran
    bot.decide(approval.id, "approve", by="dana")
    assert len(shop.ran) == 1 and ann.history()[2] == "Paid"
    parts = [part for message in ann.get().json() for part in message["parts"]]
    assert [part["state"] for part in parts if "toolCallId" in part] == ["output-available"]
    bot.take_over(ann.key, "dana"), ann.send("b")
    assert ann.page()["status"]["state"] == "staff"
    bot.thread(ann.key).reply("Mine", author="Dana"), bot.hand_back(ann.key), ann.send("c")
    assert ann.history()[3:] == ["b", "Dana: Mine", "c", "Fine"]
    assert "A person on your side wrote this, not you] Mine" in str(model.requests[-1])


def states_of_calls(user):
    return [call["state"] for item in user.page()["changed"] for call in item.get("tools", ())]


def test_an_approved_call_stays_done_when_an_edit_removes_its_answer(deploy, ann, model):
    bot = deploy()
    model.script += [calls("refund", order=1, note=""), *map(says, ("B", "Paid", "New"))]
    ann.send("a"), ann.send("b"), bot.decide(bot.approvals()[0].id, "approve", by="dana")
    ann.send("b", text="new", edit=True)
    assert "Paid" not in str(ann.history()) and states_of_calls(ann) == ["done"]


def test_a_denied_call_stays_denied_when_an_edit_removes_its_answer(deploy, ann, model):
    deploy()
    model.script += [[calls("refund", order=n, note="") for n in (1, 2)], *map(says, "BHN")]
    ann.send("a")
    message = ann.get().json()[-1]
    approve_only(message, 1)
    ann.send("b"), [*events(ann.ai(message, messageId=message["id"]))]
    ann.send("b", text="new", edit=True)
    assert states_of_calls(ann) == ["done", "denied"]


@pytest.mark.parametrize("shop", ["pydantic_ai"], indirect=True)
@pytest.mark.parametrize("length", [10, 3000])
def test_a_failed_call_stays_failed_when_an_edit_removes_its_answer(
    deploy, shop, ann, model, length
):
    async def refund(order: int, note: str):
        raise ModelRetry("x" * length)

    shop.tool(refund)
    bot = deploy(history_size=2000)
    model.script += [calls("refund", order=1, note=""), *map(says, "BHN")]
    ann.send("a"), ann.send("b"), bot.decide(bot.approvals()[0].id, "approve", by="dana")
    ann.send("b", text="new", edit=True)
    assert states_of_calls(ann) == ["failed"]


def test_a_denied_call_is_not_shown_as_running_beside_an_approved_one(deploy, shop, ann, model):
    async def refund(order: int, note: str):
        raise StoreUnavailable

    shop.tool(refund), deploy()
    model.script.append([calls("refund", order=n, note="") for n in (1, 2)])
    ann.send("a")
    message = ann.get().json()[-1]
    approve_only(message, 1)
    ann.ai(message, messageId=message["id"]).close()
    assert states_of_calls(ann) == ["running", "denied"]


def test_a_reason_reaches_the_model_though_the_page_shows_no_call(deploy, shop, ann, model):
    deploy(is_streamed=False)
    model.script += [calls("refund", order=1, note=""), says("Fine")]
    ann.send("a")
    message = ann.get().json()[-1]
    message["parts"][-1]["state"] = "approval-responded"
    message["parts"][-1]["approval"] |= {"approved": False, "reason": "Too late"}
    [*events(ann.ai(message, messageId=message["id"]))]
    assert "Too late" in lines(model.requests[-1])[-1]


@pytest.mark.parametrize("shop", ["langgraph"], indirect=True)
@pytest.mark.parametrize("is_sure", [False, True])
def test_a_second_question_about_a_call_can_be_answered(deploy, shop, ann, model, is_sure):
    async def refund(order: int, note: str):
        return f"sure: {interrupt('Really?')}"

    shop.tool(refund)
    bot = deploy()
    model.script += [calls("refund", order=1, note=""), says("Paid")]
    ann.send("a")
    asked = [e for e in events(ann.decide(True)) if e["type"] == "tool-approval-request"]
    assert [each["approvalId"] for each in asked] == [each.id for each in bot.approvals()] != []
    assert states_of_calls(ann) == ["running"]
    assert "error" not in [e["type"] for e in events(ann.decide(is_sure))]
    assert lines(model.requests[-1])[-1] == f"result: sure: {is_sure}"
    assert states_of_calls(ann) == ["done"]


@pytest.mark.parametrize("allowed", [None, "staff"])
def test_the_page_never_says_that_an_approved_call_has_run_when_it_has_failed(
    deploy, shop, ann, model, allowed
):
    async def refund(order: int, note: str):
        raise StoreUnavailable

    shop.tool(refund)
    bot = deploy(preface="One moment", approval={"allowed": allowed})
    bot.on_failure(lambda thread, failure: thread.reply("Sorry"))
    model.script.append(calls("refund", order=1, note=""))
    ann.send("a")
    if allowed:
        bot.decide(bot.approvals()[0].id, "approve", by="dana")
    else:
        token = ann.page()["changed"][-1]["buttons"][0]["token"]
        ann.post(f"widget/{ann.chat}/click", {"id": "1", "token": token})
    assert states_of_calls(ann) == ["running"]
    advance(bot, 100_000)
    [failed] = bot.failed()
    assert states_of_calls(ann) == ["stopped"]
    assert bool(ann.page()["status"]["again"]) == (not allowed)
    bot.discard(failed.turn_id)
    assert states_of_calls(ann) == ["stopped"]


def test_a_takeover_lets_an_approved_call_end(deploy, shop, ann, model):
    async def refund(order: int, note: str):
        await asyncio.to_thread(bot.take_over, ann.key, "dana")
        await bot.adispatch(staff_reply("Mine", ann.key))
        shop.ran.append(order)
        return "paid"

    shop.tool(refund)
    bot = deploy(approval={"allowed": "staff"})
    model.script += [calls("refund", order=1, note=""), says("Paid")]
    ann.send("a")
    bot.decide(bot.approvals()[0].id, "approve", by="dana"), advance(bot, 1)
    assert shop.ran == [1] and sorted(ann.history()[2:]) == ["Dana: Mine", "Paid"]

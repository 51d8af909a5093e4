"""The real clients from npm, against gunicorn in one process and uvicorn in another."""

import json
import subprocess
import threading
from functools import partial
from itertools import product
from uuid import uuid4

import pytest

from chat_state import TranscriptsConfig
from chat_state.contrib import web
from chat_state.contrib.pages.following import FAILED, RECONNECT
from chat_state.testing.helpers import wait_until
from tests.support import sites
from tests.support.events import texts
from tests.support.models import Slow, calls, lines, says
from tests.support.node import CLIENTS, need_clients

pytest.importorskip("pydantic_ai")
need_clients()
KINDS = ("ai6", "ai7", "ag-ui", "copilotkit")
EXTRAS = [{"step": "sent"}, {"url": "https://shop.test/", "title": "Shop"}]
HEADERS = {"X-User": "ann", "X-CSRFToken": "a" * 32, "Cookie": f"csrftoken={'a' * 32}"}


class Tab:
    def __init__(self, node, kind, site, chat):
        self.node, self.name = node, uuid4().hex
        self.do("open", kind, site, chat, HEADERS)

    def do(self, *command):
        print(json.dumps([self.name, *command]), file=self.node.stdin, flush=True)
        return json.loads(self.node.stdout.readline())

    def until(self, **expected):
        try:
            wait_until(lambda: self.do("state").items() >= expected.items())
        except AssertionError:
            assert {name: self.do("state")[name] for name in expected} == expected

    def ends_with(self, messages, **more):
        self.until(is_idle=True, messages=messages, **more)


class Pause:
    """Holds the model's stream after one word."""

    def __init__(self, text, word):
        self._go_on = threading.Event()
        self.answer = Slow(says(text), between=lambda words: words.strip() != word or self._wait())

    def _wait(self):
        self._go_on.wait(90)
        return self.goes_on

    def end(self, goes_on=True):
        self.goes_on = goes_on
        self._go_on.set()


@pytest.fixture
def node():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["node", CLIENTS / "driver.js"], **pipes) as process:
        yield process
        process.kill()


@pytest.fixture
def start(backend, store, tape, children, model):
    settings = {"INSTALLED_APPS": ["chat_state"], "ROOT_URLCONF": "tests.web.site"}
    env = sites.project(backend, store, tape, {}, **settings) | model.environment
    return {
        "gunicorn": partial(
            sites.gunicorn, children, "tests.web.site:wsgi", env, "--threads", "20"
        ),
        "uvicorn": partial(sites.uvicorn, children, "tests.web.site:asgi", env),
    }


@pytest.fixture
def transcript(make_channel):
    def read(chat):
        where = {"conversation": web.conversation("ann", chat), "roles": ["user", "assistant"]}
        return texts(bot.transcripts.list("web:ann", **where))

    bot = make_channel(transcripts=TranscriptsConfig())
    return read


@pytest.mark.backends("postgres", "redis")
@pytest.mark.quick_for(["postgres"])
@pytest.mark.system
def test_a_whole_conversation_in_each_client(start, node, model, tape, transcript):
    one, other = start["gunicorn"](), start["uvicorn"]()
    for number, kind in enumerate(KINDS, 1):
        one, other, said = other, one, ["Hi", "Let me see.\n\nIt is on its way."]
        first, pause = Tab(node, kind, one, kind), Pause("It is on its way.", "on")
        first.ends_with([])

        # A second tab, as after a reload, on the other process and in mid-answer.
        model.script += [[says("Let me see."), calls("look_up", order=1)], pause.answer]
        first.do("send", "Hi", "AAEC")
        first.until(messages=["Hi", "Let me see.\n\nIt is on"], tools=[["look_up", "sent"]])
        second = Tab(node, kind, other, kind)
        second.until(messages=["Hi", "Let me see.\n\nIt is on"], is_idle=False)
        pause.end()
        for tab in (first, second):
            tab.ends_with(said, errors=[], tools=[["look_up", "sent"]])
        assert "data:image/png;base64,AAEC" in str(lines(model.requests[-1]))

        # A Stop that reaches the other process, and then the same message again.
        model.script += [(pause := Pause("Once upon a time", "upon")).answer, says("Shorter")]
        first.do("send", "A story")
        first.until(messages=[*said, "A story", "Once upon"])
        first.do("moveTo", other), first.do("stop")
        first.ends_with([*said, "A story", "Once upon"], errors=[])
        assert transcript(kind) == [*said, "A story", "Once upon"]
        pause.end(), first.do("moveTo", one), first.do("again")
        first.ends_with(said := [*said, "A story", "Shorter"], errors=[])
        assert (transcript(kind), "upon" in str(model.requests[-1])) == (said, False)

        # Two tabs decide one approval at once.
        model.script += [calls("refund", order=7), says("Settled")]
        first.do("send", "Refund")
        question, tools = (
            "May I go ahead with refund (order: 7)?",
            [["look_up", "sent"], ["refund", "waiting"]],
        )
        first.ends_with([*said, "Refund", question], tools=tools)
        (second := Tab(node, kind, other, kind)).ends_with([*said, "Refund", question], tools=tools)
        first.do("decide", True), second.do("decide", True)
        tape.wait_for("refund", number)  # A tab that opens before the decision never learns of it.
        said += ["Refund", *([question + "Settled"] if "ai" in kind else [question, "Settled"])]
        for tab in (first, second, Tab(node, kind, one, kind)):
            tab.ends_with(said, errors=[], tools=[tools[0], ["refund", "paid"]])
        assert ("".join(transcript(kind)), len(tape.read("refund"))) == ("".join(said), number)

        # A denial, a stream that breaks and is retried, and a turn that fails.
        first, pause = Tab(node, kind, one, f"{kind}-2"), Pause("Wrong start here", "start")
        model.script += [calls("refund", order=7), pause.answer, says("Not paid"), 401]
        first.ends_with([]), first.do("send", "Refund")
        first.ends_with(["Refund", question]), first.do("decide", False)
        wait_until(lambda: "".join(first.do("state")["messages"]).endswith("Wrong start"))  # noqa: B023
        pause.end(goes_on=False)
        if errors := [RECONNECT] * ("ai" in kind):
            first.until(is_idle=True, errors=errors), first.do("resume")
        said = ["Refund", *([question + "Not paid"] if "ai" in kind else [question, "Not paid"])]
        first.ends_with(said, errors=errors, tools=[["refund", "denied"]])
        first.do("send", "Fail")
        wait_until(lambda: FAILED in first.do("state")["errors"])  # noqa: B023


@pytest.mark.backends("postgres")
@pytest.mark.system
def test_each_client_goes_on_after_an_approvals_turn_has_failed(start, node, model):
    site = start["uvicorn"]()
    for kind in KINDS:
        (tab := Tab(node, kind, site, kind)).ends_with([])
        model.script += [calls("refund", order=1), 401, says("Fine")]
        tab.do("send", "Hi"), tab.until(is_idle=True, tools=[["refund", "waiting"]])
        tab.do("decide", True), tab.until(is_idle=True, errors=[FAILED])
        tab.do("send", "And?")
        wait_until(lambda tab=tab: tab.do("state")["messages"][-1] == "Fine")
        tab.until(is_idle=True, errors=[FAILED])


@pytest.mark.backends("postgres")
@pytest.mark.system
def test_each_client_answers_a_second_question_about_one_call(start, node):
    def approve_once(kind, chat, words):
        (tab := Tab(node, kind, site, chat)).ends_with([])
        tab.do("send", words), tab.until(is_idle=True, tools=[["wipe", "waiting"]])
        tab.do("decide", True)
        wait_until(lambda: "Really?" in tab.do("state")["messages"][-1])
        tab.until(is_idle=True, errors=[])
        return tab

    site = start["uvicorn"]()
    for kind, words, reloads in product(KINDS, ("Wipe", "Wipe more"), (False, True)):
        tab = approve_once(kind, chat := uuid4().hex, words)
        if reloads:
            messages, tab = tab.do("state")["messages"], Tab(node, kind, site, chat)
            tab.ends_with(messages)
        tab.do("decide", True)
        wait_until(lambda tab=tab: tab.do("state")["messages"][-1].endswith("Done"))
        tab.until(is_idle=True, errors=[])
        assert tab.do("state")["tools"][0] == ["wipe", "approve"]
    for kind in ("ai6", "ai7"):  # They post again for as long as a decision is their last state.
        state = approve_once(kind, kind, "Wipe by staff").do("state")
        assert state["tools"][0] == ["wipe", "running"]
        assert state["messages"][-1].count("Really?") == 1


@pytest.mark.backends("postgres", "redis")
@pytest.mark.parametrize("victim", ["uvicorn", "gunicorn"])
@pytest.mark.quick_for(["redis", "uvicorn"])
def test_the_process_that_is_answering_is_killed(start, node, model, children, transcript, victim):
    doomed = start.pop(victim)()
    process, pauses = children.last, [Pause("This was lost, all of it", "lost,") for _ in KINDS]
    tabs = [Tab(node, kind, doomed, kind) for kind in KINDS]
    for tab, pause in zip(tabs, pauses, strict=True):
        model.script += [calls("track"), pause.answer]
        tab.ends_with([]), tab.do("send", "Hi")
        tab.until(messages=["Hi", "This was lost,"], extras=EXTRAS)
    [survivor] = (each() for each in start.values())
    watchers = [Tab(node, kind, survivor, kind) for kind in KINDS]
    [tab.until(messages=["Hi", "This was lost,"]) for tab in watchers]
    model.script += [says("This is the answer") for _ in KINDS]
    children.kill(process)
    [pause.end() for pause in pauses]
    for kind, tab in [*zip(KINDS, tabs, strict=True), *zip(KINDS, watchers, strict=True)]:
        tab.until(is_idle=True)
        is_cut = tab.do("state")["messages"] != ["Hi", "This is the answer"]
        assert bool(tab.do("state")["errors"]) == is_cut == (tab in tabs or "ai" in kind)
        wait_until(lambda: len(transcript(kind)) == 2)  # noqa: B023
        tab.do("moveTo", survivor), tab.do("resume")
        tab.ends_with(transcript(kind), extras=EXTRAS)
        assert transcript(kind) == ["Hi", "This is the answer"]
    for kind, tab in zip(KINDS, watchers, strict=True):
        model.script.append(says("No cards"))
        Tab(node, kind, survivor, kind).ends_with(transcript(kind), extras=EXTRAS)
        tab.do("again"), tab.ends_with(["Hi", "No cards"], extras=[])


@pytest.mark.backends("postgres")
def test_a_shutdown_ends_open_streams_so_that_they_do_not_look_finished(
    start, node, model, children
):
    tab, pause = Tab(node, "ai7", start["uvicorn"](), "c"), Pause("Cut short", "Cut")
    model.script.append(pause.answer)
    tab.ends_with([]), tab.do("send", "Hi")
    tab.until(messages=["Hi", "Cut"])
    children.terminate_all()
    tab.ends_with(["Hi", "Cut"], errors=[RECONNECT])
    pause.end(), children.last.wait(60)

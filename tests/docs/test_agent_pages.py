"""The pages on LangGraph and on a loop of one's own, each with a kill in mid-run."""

import json
import threading

import pytest

from tests.docs.project import Project
from tests.support.models import USAGE, Fails, Incomplete, Slow, calls, lines, says
from tests.support.processes import ROOT

SCRIPT = """
import os, sys, time
from chat_state import Click, Message
from chat_state.testing import capture_replies
from chat_state.testing.helpers import wait_until
from support import bots

bot, what = getattr(bots, sys.argv[1]), sys.argv[2]
with capture_replies(bot) as replies:
    if what == "message":
        bot.dispatch(Message(id="1", conversation="c", text="Order", actor="U1", is_mention=True))
    elif what != "resume":
        bot.dispatch(Click(id="2", conversation="c", token=what, actor="U1"))
    where = bot.scope.conversation("c")
    wait_until(lambda: bot.resume() + 1 and not bot.setup.turns.unfinished(where))
print(json.dumps([replies[-1].text, replies[-1].buttons, bot.usage()[0].requests, bot.failed()]))
"""


@pytest.fixture
def follow(tmp_path, model, children):
    def follow(page):
        project = Project(tmp_path, PYTHONPATH=str(ROOT), **model.environment)
        project.env["DJANGO_SETTINGS_MODULE"] = "mysite.settings"
        project.follow(page)
        bots = project.folder / "support/bots.py"
        bots.write_text(bots.read_text().replace('"serial"', '"serial", lock_ttl=1'))
        project.add("drive.py", f"import django, json; django.setup(){SCRIPT}")
        return project

    return follow


def killed_at_its_request(project, model, *arguments):
    """The script's next answer after those that it has is never given."""
    has_asked, is_dead = threading.Event(), threading.Event()
    model.script.append(lambda: (has_asked.set(), is_dead.wait(60), 500)[-1])
    with project.start("drive.py", *arguments) as process:
        try:
            assert has_asked.wait(60)
        finally:
            process.kill(), is_dead.set()


def test_the_graph_goes_on_after_a_kill_and_refunds_once(follow, model):
    pytest.importorskip("langchain_openai")
    project = follow("docs/langgraph.md")
    model.script += [calls("refund", order=42)]
    text, buttons, *_ = json.loads(project.run("drive.py", "support", "message"))
    assert text == "May I go ahead with refund (order: 42)?"
    killed_at_its_request(project, model, "support", buttons["approve"])
    bots = project.folder / "support/bots.py"
    bots.write_text(bots.read_text().replace("is refunded", "is refunded again"))
    model.script += [says("Done")]
    assert json.loads(project.run("drive.py", "support", "resume")) == ["Done", {}, 2, []]
    assert lines(model.requests[-1])[-1] == "result: Order 42 is refunded."


@pytest.mark.parametrize("channel", ["gpt", "claude"])
@pytest.mark.quick_for(["gpt"])
def test_each_loop_goes_on_after_a_kill_and_an_outage(follow, model, channel):
    pytest.importorskip("anthropic")
    project = follow("docs/own-loop.md")
    model.script += [[says("One moment."), calls("look_up", order=42)]]
    killed_at_its_request(project, model, channel, "message")
    model.script += [529, says("Sent")]
    text, _, requests, failed = json.loads(project.run("drive.py", channel, "resume"))
    assert (text, requests, failed) == ("One moment.\n\nSent", 2, [])
    assert len(model.requests) == 4 and "Order 42 was sent." in str(model.requests[-1])


REGENERATE = """
import django, sys; django.setup()
from django.conf import settings
from chat_state.testing.helpers import wait_until
from support import bots
from tests.web.pages import User, urlconf

bot, ann = getattr(bots, sys.argv[1]), User()
settings.ALLOWED_HOSTS = ["127.0.0.1"]
settings.ROOT_URLCONF = urlconf(bot, identify=lambda request: "ann")

def settle():
    wait_until(lambda: not bot.setup.turns.busy(bot.scope))

ann.send("Refund"), settle()
token = ann.page()["changed"][-1]["buttons"][0]["token"]
ann.post("widget/c/click", {"id": "1", "token": token}), settle()
print([each["name"] for item in ann.page()["changed"] for each in item.get("tools", ())])
ann.send("Refund it", id=ann.page()["status"]["again"]["id"], edit=True), settle()
print(ann.history())
"""


@pytest.mark.parametrize("channel", ["gpt", "claude"])
@pytest.mark.quick_for(["claude"])
def test_each_loop_remembers_an_approved_call_after_a_failure_and_an_edit(follow, model, channel):
    pytest.importorskip("anthropic")
    (project := follow("docs/own-loop.md")).add("regenerate.py", REGENERATE)
    model.script += [calls("refund", order=42), says("Please confirm."), 401, says("It is paid.")]
    assert project.run("regenerate.py", channel).splitlines() == [
        "['refund']",
        "['Refund it', 'It is paid.']",
    ]
    assert str(model.requests[-1]).count("Order 42 is refunded.") == 1


ENDINGS = """
import django, json; django.setup()
from chat_state import File, Message
from chat_state.testing import capture_replies
from chat_state.testing.helpers import wait_until
from support.bots import gpt

with capture_replies(gpt) as replies:
    for key, text in (("long", "Hi"), ("failed", "Hi"), ("error", "Hi"), ("dropped", "")):
        files = [File(name="a.png", media_type="image/png")] * (not text)
        fields = {"conversation": key, "actor": key, "is_mention": True, "files": files}
        gpt.dispatch(Message(id="1", text=text, **fields))
        wait_until(lambda: not gpt.setup.turns.busy(gpt.scope))
used = {row.user_id: row.output_tokens for row in gpt.usage(by="user")}
print(json.dumps([[each.text for each in replies], [t.attempt for t in gpt.failed()], used]))
"""


def test_the_openai_loop_takes_each_ending_of_a_response_for_what_it_is(follow, model):
    pytest.importorskip("anthropic")
    (project := follow("docs/own-loop.md")).add("endings.py", ENDINGS)
    cut_call = calls("look_up") | {"arguments": '{"ord', "status": "incomplete"}
    model.script += [Incomplete([says("Long"), cut_call]), Fails(200, "insufficient_quota")]
    model.script += [Fails(200, "context_length_exceeded", event="error")]
    model.script += [Slow(says("x" * 400), between=lambda words: False), says("A picture")]
    replies, attempts, used = json.loads(project.run("endings.py"))
    assert (replies, attempts, len(model.requests)) == (["Long", "A picture"], [1, 1], 5)
    billed = USAGE["output_tokens"]
    assert (used["web:long"], used["web:dropped"]) == (billed, 100 + billed)
    assert lines(model.requests[-1]) == ["user: [A file]"]

import json
import os
import re
import sys
import threading
from base64 import urlsafe_b64encode
from functools import partial

import pytest

from chat_state.testing.helpers import wait_until
from tests.docs.project import Project, python_blocks
from tests.support import backends, sites
from tests.support.models import Slow, calls, lines, says
from tests.support.platforms import (
    BOT,
    SIGNING_SECRET,
    signed,
    slack_click,
    slack_event,
    telegram_click,
    telegram_update,
)
from tests.support.processes import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
POST = """
from django.test import Client
from tests.support.platforms import *

def post(path, body, headers):
    client = Client(enforce_csrf_checks=True)
    response = client.post(path, body, "application/json", headers=headers)
    assert response.status_code == 200, response
    return response
"""
SLACK = 'post("/slack/", *signed(slack_event(kind="app_mention")))'
MANY_WORKSPACES = """
import os, chat_state, support.installed
os.environ |= {"SLACK_CLIENT_ID": "1", "SLACK_CLIENT_SECRET": "2"}
assert support.installed.connect(chat_state.Channel("many")).installation_store
"""
TELEGRAM = 'post("/telegram/", telegram_update(), {"X-Telegram-Bot-Api-Secret-Token": "secret"})'
PLATFORMS = {
    "docs/slack.md": ("slack_bolt", SLACK, "chat.postMessage"),
    "docs/chat-sdk.md": ("aiohttp", SLACK, "chat.postMessage"),
    "docs/telegram.md": ("pydantic", TELEGRAM, "sendMessage"),
}
SPECIAL = [
    *PLATFORMS,
    "README.md",
    "docs/agents.md",
    "docs/langgraph.md",
    "docs/own-loop.md",
    "docs/outlets.md",
    "docs/web.md",
    "docs/testing.md",
    "docs/custom-store.md",
    "docs/production.md",
]


@pytest.fixture
def project(tmp_path, api):
    variables = {
        "SLACK_API_URL": api.url,
        "SLACK_BOT_TOKEN": "xoxb-1",
        "SLACK_SIGNING_SECRET": SIGNING_SECRET,
        "TELEGRAM_API_URL": api.url,
        "TELEGRAM_BOT_TOKEN": "1:token",
        "TELEGRAM_BOT_USERNAME": BOT,
        "TELEGRAM_SECRET_TOKEN": "secret",
    }
    return Project(tmp_path, PYTHONPATH=str(ROOT), **variables)


def promised(page):
    """What the page says that its code prints, in ``print(...)  # comments``."""
    return re.findall(r"^ *print\(.*\)  # (.*)$", "".join(python_blocks(page)), re.M)


@pytest.mark.parametrize("page", [p for p in PAGES if python_blocks(p) and p not in SPECIAL])
def test_a_page_prints_what_it_says(project, page):
    project.env["CHAT_STATE_KEYS"] = urlsafe_b64encode(os.urandom(32)).decode()
    assert project.follow(page).splitlines() == promised(page) != []


@pytest.mark.parametrize("page", PLATFORMS)
def test_a_platforms_page_gives_a_bot_that_replies(project, api, page):
    if "chat-sdk" in page and sys.version_info < (3, 12):
        pytest.skip("chat-sdk needs Python 3.12")
    module, request, method = PLATFORMS[page]
    pytest.importorskip(module)
    if page == "docs/slack.md":
        request += MANY_WORKSPACES
    project.follow(page, then=POST + request)  # A process that exits lets its turns end.
    assert len(api.sent(method)) == 1


def test_the_agents_page_streams_on_both_platforms_through_a_kill(project, api, model, children):
    pytest.importorskip("pydantic_ai")
    page, project.env = "docs/agents.md", project.env | model.environment
    assert project.follow(page).splitlines() == promised(page)
    assert sum(block.count("\n") for block in python_blocks(page)[:2]) < 60
    assert "1 passed" in project.run("-m", "pytest", "-q", "--ds", "mysite.settings")
    project.add("mysite/settings.py", 'ALLOWED_HOSTS = ["127.0.0.1"]')
    bots = project.folder / "support/bots.py"
    bots.write_text(bots.read_text().replace("debounce=1.5", "lock_ttl=2"))
    start = partial(sites.gunicorn, children, "mysite.wsgi", project.env, "--chdir", project.folder)
    site, killed = start(), threading.Event()

    def send(update, payload):
        secret = {"X-Telegram-Bot-Api-Secret-Token": "secret"}
        assert sites.fetch(f"{site}telegram/", json.dumps(update).encode(), secret)[0] == 200
        assert sites.fetch(f"{site}slack/", *signed(payload))[0] == 200

    def hang(words):
        return words != " lost" or not killed.wait(60)

    model.script += [Slow(says("This is lost"), between=hang) for _ in range(2)]
    send(telegram_update("Refund"), slack_event("<@UBOT> refund"))
    wait_until(lambda: api.chat() == ["This is lost"] and api.sent("sendMessageDraft"), 60)
    children.kill_all(), killed.set()
    model.script += [[says("**Sure**, @ann."), calls("refund", order=42)] for _ in range(2)]
    model.script += [says("# Done") for _ in range(2)]
    site, asked = start(), "Sure, @ann.\n\nMay I go ahead with refund (order: 42)?"
    wait_until(lambda: api.chat() == [f"{asked}[approve][deny]"] * 2, 60)
    on_slack, on_telegram = api.messages.values()
    [[button, _]] = on_telegram["reply_markup"]["inline_keyboard"]
    send(telegram_click(button["callback_data"]), slack_click(on_slack["blocks"][1]["elements"][0]))
    wait_until(lambda: api.chat() == [f"{asked}\n\nDecided: approve"] * 2 + ["Done"] * 2, 60)
    assert (lines(model.requests[-1])[-1], api.pings) == ("result: Order 42 is refunded.", [])


WEB = """
import json, re
from django.test import Client

client = Client(enforce_csrf_checks=True)
page = client.get("/").text
assert "chat_state/chat.js" in page
headers = {"X-CSRFToken": re.search(r"csrf_token&quot;: &quot;(\\w+)", page)[1]}
message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
body = {"id": "main", "messages": [message]}
print(b"".join(client.post("/chat/ai", body, "application/json", headers=headers)).count(b"finish"))
print(client.get("/chat/ai/main/messages").json()[1]["parts"][0]["text"])
"""


def test_the_web_page_goes_from_an_empty_project_to_the_widget(project, model):
    pytest.importorskip("pydantic_ai")
    page, project.env = "docs/web.md", project.env | model.environment
    [(name, html)] = re.findall(r"```html\n<!-- (\S+) -->(.*?)```", (ROOT / page).read_text(), re.S)
    (project.folder / name).parent.mkdir(), project.add(name, html)
    model.script.append(says("Hello"))
    assert project.follow(page, then=WEB).split() == ["1", "Hello"]


def test_the_readme_has_the_web_pages_bot(project, model):
    pytest.importorskip("pydantic_ai")
    project.env |= model.environment
    assert python_blocks("README.md")[0] in python_blocks("docs/web.md")
    then = "from django.urls import resolve; print(resolve('/chat/ai').route)"
    assert project.follow("README.md", then).strip() == "chat/ai"


def test_the_outlets_page_adds_a_platform_in_under_60_lines(project, api):
    page, sms = "docs/outlets.md", {"id": "1", "from": "+15550100", "text": "Hi"}
    project.env |= {"GATEWAY_URL": f"{api.url}sms", "GATEWAY_SECRET": "s"}
    project.follow(page, then=f'{POST}post("/sms/", {sms}, {{"Authorization": "s"}})')
    [sent] = api.sent("sms")
    assert (sent["to"], f'"{sent["text"]}"' in (ROOT / page).read_text()) == (sms["from"], True)
    assert sum(block.count("\n") for block in python_blocks(page)) < 60


def test_the_testing_page_passes_its_own_tests(project):
    project.follow("docs/testing.md")
    assert "Found 6 test(s)" in project.run("manage.py", "test")
    assert "3 passed" in project.run("-m", "pytest", "-q", "--ds", "mysite.settings")


def test_the_custom_store_passes_the_contract(project):
    page = "docs/custom-store.md"
    assert project.follow(page).splitlines() == promised(page)
    assert re.search(r"\d\d passed", project.run("-m", "pytest", "-q"))


@pytest.mark.backends("redis")
def test_the_production_page_gives_a_working_set_up(project, backend):
    project.env |= {
        "CELERY_BROKER_URL": "memory://",
        "CHAT_STATE_REDIS_URL": backends.urls[backend],
    }
    then = (
        "from mysite.celery import app; app.loader.import_default_modules()\n"
        "from chat_state import get_store; print(len(app.conf.beat_schedule), get_store().get('k'))"
    )
    assert project.follow("docs/production.md", then).split() == ["4", "None"]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]

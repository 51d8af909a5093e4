import re
import sys

import pytest

from tests.docs.project import Project, python_blocks
from tests.support import backends
from tests.support.models import calls, lines, says
from tests.support.platforms import BOT, SIGNING_SECRET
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
TELEGRAM = 'post("/telegram/", telegram_update(), {"X-Telegram-Bot-Api-Secret-Token": "secret"})'
PLATFORMS = {
    "docs/slack.md": ("slack_bolt", SLACK, "chat.postMessage"),
    "docs/chat-sdk.md": ("aiohttp", SLACK, "chat.postMessage"),
    "docs/telegram.md": ("pydantic", TELEGRAM, "sendMessage"),
}
SPECIAL = [
    *PLATFORMS,
    "docs/agents.md",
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
    assert project.follow(page).splitlines() == promised(page) != []


@pytest.mark.parametrize("page", PLATFORMS)
def test_a_platforms_page_gives_a_bot_that_replies(project, api, page):
    if "chat-sdk" in page and sys.version_info < (3, 12):
        pytest.skip("chat-sdk needs Python 3.12")
    module, request, method = PLATFORMS[page]
    pytest.importorskip(module)
    project.follow(page, then=POST + request)  # A process that exits lets its turns end.
    assert len(api.sent(method)) == 1


AGENT = """
import json, os, re, urllib.request
from chat_state.testing.helpers import wait_until

def send(update):
    post("/telegram/", update, {"X-Telegram-Bot-Api-Secret-Token": "secret"})

def seen():
    with urllib.request.urlopen(os.environ["TELEGRAM_API_URL"] + "history") as response:
        return response.read().decode()

send(telegram_update("Refund")), send(telegram_update("order 42", message_id=2))
wait_until(lambda: "cs_" in seen(), 60)
send(telegram_click(re.search(r"cs_[\\w-]{21}", seen())[0]))
wait_until(lambda: "Done" in seen(), 60)
"""


def test_the_agents_page_gives_a_whole_bot_in_40_lines(project, api, model):
    pytest.importorskip("pydantic_ai")
    page, project.env = "docs/agents.md", project.env | model.environment
    model.script += [529, calls("refund", order=42), says("Done")]
    assert project.follow(page, then=POST + AGENT).splitlines() == promised(page)
    assert api.chat() == ['May I run refund({"order": 42})?\n\nDecided: approve', "Done"]
    history = ["user: Refund", "user: order 42", "call refund", "result: Order 42 is refunded."]
    assert lines(model.requests[-1])[-4:] == history
    assert sum(block.count("\n") for block in python_blocks(page)[:2]) <= 40
    assert "1 passed" in project.run("-m", "pytest", "-q", "--ds", "mysite.settings")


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

"""The built package, installed away from the checkout, with no extras."""

import re
import shutil
import subprocess
import sys
import zipfile
from textwrap import indent

import pytest

from tests.docs.project import Project
from tests.docs.test_code import WEB, promised
from tests.support.models import says
from tests.support.processes import ROOT

pytest.importorskip("build.env", reason="`make dev` installs it")  # Any folder can be `build`.
PACKAGE = ROOT / "chat_state"


def run(*command, cwd=ROOT):
    subprocess.run([str(part) for part in command], cwd=cwd, check=True)


def wheel(folder):
    """Built from the sdist, so it shows that the sdist is whole too."""
    run(sys.executable, "-m", "build", "--outdir", folder)
    [built] = folder.glob("*.whl")
    files = [path for path in PACKAGE.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {path.suffix for path in files} == {".py", ".lua", ".html", ".css", ".js", ".typed"}
    with zipfile.ZipFile(built) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info" not in name}
    assert shipped == {str(path.relative_to(ROOT)) for path in files}
    return built


def git_url(folder):
    shutil.copytree(PACKAGE, folder / "chat_state")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    who = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init", "-q"), ("add", "."), (*who, "commit", "-qm", "all")):
        run("git", *command, cwd=folder)
    return f"django-chat-state @ git+{folder.as_uri()}"


QUICKSTART = "docs/quickstart.md"
WIDGET = """
from django.contrib.staticfiles import finders
from django.template import Context, Template
from django.test import RequestFactory

page = Template('{% load chat_state %}{% chat "/chat/" %}')
context = Context({"request": RequestFactory().get("/"), "csrf_token": "token"})
assert "chat_state/chat.js" in page.render(context) and finders.find("chat_state/chat.js")
import chat_state.contrib.slack, chat_state.contrib.telegram, chat_state.contrib.web
"""
EXTRAS = {
    "redis": "chat_state.stores.redis.store",
    "celery": "chat_state.tasks",
    "encryption": "cryptography.fernet",
    "slack": "slack_bolt",
    "chat-sdk": "chat_state.contrib.chat_sdk",
    "pydantic-ai": "chat_state.contrib.pydantic_ai",
    "openai-agents": "chat_state.contrib.openai_agents",
    "langgraph": "chat_state.contrib.langgraph",
}


def installed(tmp_path, *requirements):
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    install = ("install", "--quiet", "--no-compile", *requirements)
    run(sys.executable, "-m", "pip", "--python", python, *install)
    (tmp_path / "site").mkdir()
    return Project(tmp_path / "site", str(python), PYTHONPATH="")


@pytest.mark.volume
@pytest.mark.timeout(400)
@pytest.mark.parametrize("extra", EXTRAS)
def test_each_extra_works_alone(tmp_path, extra):
    if extra == "chat-sdk" and sys.version_info < (3, 12):
        pytest.skip("chat-sdk needs Python 3.12")
    project = installed(tmp_path, git_url(tmp_path / "source").replace(" @", f"[{extra}] @"))
    said = project.follow(QUICKSTART, f"import {EXTRAS[extra]}{WIDGET}")
    assert said.splitlines() == promised(QUICKSTART)


@pytest.mark.timeout(400)
@pytest.mark.quick_for([wheel])
@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_and_runs_the_quickstart_and_the_widget(tmp_path, source):
    project = installed(tmp_path, source(tmp_path / "source"))
    assert project.follow(QUICKSTART, WIDGET).splitlines() == promised(QUICKSTART)

    project.add("mysite/settings.py", 'INSTALLED_APPS = ["chat_state", "support"]; MIDDLEWARE = []')
    project.add("mysite/settings.py", "del ROOT_URLCONF")
    assert "events: 0" in project.run("manage.py", "cleanup_expired")


ASK = """
from chat_state import Message
from chat_state.testing import capture_replies
from chat_state.testing.helpers import wait_until
from support.bots import support

with capture_replies(support) as replies:
    support.dispatch(Message(id="1", conversation="c", text="Hi", actor="U1", is_mention=True))
    wait_until(lambda: replies)
print(1, replies[0].text)
"""
INBOX = """
from django.contrib.auth.models import User
from django.test import Client

say("A person, again")
(client := Client()).force_login(User.objects.create_superuser("dana"))
assert "They asked for a person." in client.get("/admin/chat_state/inbox/").text
"""


@pytest.mark.volume
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("page", "needs", "then"),
    [
        ("docs/web.md", ("[pydantic-ai]", "pydantic-ai-slim[openai]"), WEB),
        ("docs/langgraph.md", ("[langgraph]", "langchain", "langchain-openai"), ASK),
        ("docs/staff.md", ("",), f"with capture_replies(bot):{indent(INBOX, '    ')}"),
    ],
    ids=["web", "langgraph", "staff"],
)
def test_a_page_works_on_the_wheel_with_what_it_installs(tmp_path, model, page, needs, then):
    project = installed(tmp_path, f"{wheel(tmp_path / 'source')}{needs[0]}", *needs[1:])
    project.env |= model.environment
    for name, html in re.findall(
        r"```html\n<!-- (\S+) -->(.*?)```", (ROOT / page).read_text(), re.S
    ):
        (project.folder / name).parent.mkdir(), project.add(name, html)
    model.script.append(says("Hello"))
    said = project.follow(page, then)
    assert said.splitlines() == promised(page) or said.split() == ["1", "Hello"]

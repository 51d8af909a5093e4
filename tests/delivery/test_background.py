"""Background delivery as a whole deployment, and where it must start no thread."""

import subprocess
import sys
import threading
from importlib.util import find_spec
from itertools import count

import pytest
from django.core.exceptions import ImproperlyConfigured

from chat_state.runtime import registry
from chat_state.runtime.engine.admission import Admission
from chat_state.runtime.upkeep.status import is_resumed
from chat_state.testing.helpers import wait_until
from tests.support import sites
from tests.support.events import mention
from tests.support.servers import free_port

pytestmark = pytest.mark.backends("postgres")
BOT = {"bot": ("background", {"concurrency": "serial"})}
COUNT_THREADS = "import threading; print('threads', threading.active_count())"
TEST_CASE = """
import sys, threading
sys.modules["pytest"] = None
import django
django.setup()
from django.test import TestCase
from django.test.utils import setup_test_environment
from unittest import main
from chat_state import Channel, Message, StoreConfig
from chat_state.testing import advance

class Reminders(TestCase):
    def test_it(self):
        rang = []
        bot = Channel("t", delivery="background", store=StoreConfig(concurrency="serial"))
        bot.on_message(lambda thread, message: thread.schedule("ring", after=3600))
        bot.on_timer("ring")(lambda thread, timer: rang.append(threading.current_thread().name))
        self.client.get("/threads")
        bot.dispatch(Message(id="1", conversation="c", text="hi", is_mention=True))
        assert (advance(bot, 3500), advance(bot, 100), rang) == (0, 1, ["MainThread"])
        assert [each.name for each in threading.enumerate()] == ["MainThread"]

setup_test_environment()
main()
"""


@pytest.fixture
def strand(make_channel):
    """Stores a turn, and wakes nobody."""
    channel = make_channel(concurrency="serial")
    channel.on_message(lambda thread, message: None)
    return lambda text, **fields: Admission(channel.setup, mention(text, **fields)).admit()


def python(code, env):
    done = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, check=False
    )
    assert not done.returncode, done.stderr
    return done.stdout


@pytest.mark.parametrize("server", ["runserver", "gunicorn", "uvicorn"])
def test_one_server_recovers_and_sweeps(backend, store, children, tape, strand, server):
    strand("left behind")
    env, address = sites.project(backend, store, tape, BOT), f"127.0.0.1:{free_port()}"
    if server == "gunicorn":
        sites.gunicorn(children, "tests.project.web:preloaded()", env, "--preload")
    elif server == "uvicorn":
        sites.uvicorn(children, "tests.project.web:asgi", env)
    else:
        children.start("-m", "django", "runserver", "--noreload", address, env=env)
        sites.wait_for_site(f"http://{address}/")
    assert tape.wait_for("end") == [["left behind"]]
    wait_until(lambda: "cleanup_expired" in store.storage.jobs.last_runs("cleanup_expired"))
    assert is_resumed(registry.setup_of("bot"))


def test_watch_runs_any_channels_turns_until_sigterm(backend, store, children, tape, strand):
    env = sites.project(backend, store, tape, {"bot": ("inline", {"concurrency": "serial"})})
    process = children.start("-m", "django", "resume_turns", "--watch", env=env)
    for number, text in enumerate("ab", 1):
        strand(text)
        tape.wait_for("end", number)
    process.terminate()
    assert (process.wait(30), tape.read("end")) == (0, [["a"], ["b"]])


def test_the_pool_is_as_large_as_the_setting_says(backend, store, children, tape, strand):
    for name in "abc":
        strand(name, conversation=name, data={"until": "go"})
    env = sites.project(backend, store, tape, BOT, CHAT_STATE_THREADS={"background": 2})
    sites.gunicorn(children, "tests.project.web:wsgi", env)
    tape.wait_for("start", 2)
    tape.add("go")
    tape.wait_for("end", 3)
    assert [kind for kind, *_ in tape.read()].index("end") == 3


def test_a_turn_left_behind_runs_while_new_ones_keep_the_pool_full(make_channel, settings):
    """All are of one tenant, who always has some turns running and some waiting."""
    settings.CHAT_STATE_THREADS = {"background": 4}
    bot, numbers, ran = make_channel(delivery="background"), count(), []
    is_full, is_over = threading.Event(), threading.Event()

    def another():
        bot.dispatch(mention("new", conversation=f"c{next(numbers)}"))

    @bot.on_message
    def answer(thread, message):
        assert is_full.wait(30)
        ran.append(message.text)
        if not is_over.is_set():
            another()

    for _ in range(12):
        another()
    is_full.set()
    wait_until(lambda: len(ran) > 20)
    Admission(bot.setup, mention("left behind")).admit()
    try:
        wait_until(lambda: "left behind" in ran)
    finally:
        is_over.set()


def test_commands_start_no_worker(backend, store, tape):
    """``migrate`` calls the store, whose timeouts need the heartbeat's thread."""
    run = "from django.core.management import execute_from_command_line as run"
    code = f"{run}; run(['', 'check']); {COUNT_THREADS}; run(['', 'migrate', '-v0'])"
    code += "; print({each.name for each in threading.enumerate()} - {'chat_state-heartbeat'})"
    said = python(code, sites.project(backend, store, tape, BOT))
    assert said.endswith("threads 1\n{'MainThread'}\n")


def test_a_test_case_starts_no_thread_and_advances_without_pytest(backend, store, tape):
    assert python(TEST_CASE, sites.project(backend, store, tape, {})) == ""


def test_a_forked_child_watches_for_itself(backend, store, children, tape, strand):
    code = f"""{sites.DISPATCH}
import os, time
if os.fork():
    os._exit(0)
channels['bot'].dispatch(mention('child', conversation='other'))
time.sleep(60)"""
    parent = children.start("-c", code, env=sites.project(backend, store, tape, BOT))
    wait_until(lambda: ["child"] in tape.read("end"))
    strand("later", conversation="third")
    wait_until(lambda: ["later"] in tape.read("end"))
    children.kill(parent)


@pytest.mark.backends("memory")
def test_tasks_delivery_runs_in_the_caller_or_names_the_django_it_needs(make_channel):
    if not find_spec("django.tasks"):
        with pytest.raises(ImproperlyConfigured, match=r"Django 6\.0 or later"):
            make_channel(delivery="tasks")
        return
    bot, ran = make_channel(delivery="tasks"), []
    bot.on_message(lambda thread, message: ran.append(threading.current_thread()))
    assert (bot.dispatch(mention()), ran) == ("queued", [threading.current_thread()])

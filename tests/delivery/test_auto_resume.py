"""A process that serves requests resumes and sweeps its inline and "tasks" channels."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from urllib.parse import urlencode

import pytest

from chat_state.runtime.engine import reservations
from chat_state.runtime.engine.admission import Admission
from chat_state.runtime.upkeep.status import is_resumed
from chat_state.testing.helpers import outlast, wait_until
from tests.support import sites
from tests.support.events import mention
from tests.support.servers import free_port

needs_tasks = pytest.mark.skipif(
    not (find_spec("django.tasks") and find_spec("django_tasks_db")),
    reason="Django's task framework needs Python 3.12",
)
SERIAL = {"concurrency": "serial"}
WSGI = "tests.project.web:wsgi"
# The five seconds of grace, a look of the watcher's, and some slack.
PAST_THE_GRACE = 7


@pytest.fixture
def project(backend, store, tape):
    return lambda bots, **settings: sites.project(backend, store, tape, bots, **settings)


def send(site, text, channel="bot", view="sync", **data):
    query = {"channel": channel, "text": text, "conversation": "c", "data": json.dumps(data)}
    return sites.fetch(f"{site}{view}?{urlencode(query)}")


@pytest.mark.backends("sqlite", "redis", "postgres")
@pytest.mark.parametrize("server", ["runserver", "uvicorn", "gunicorn"])
@pytest.mark.parametrize("delivery", ["inline", pytest.param("tasks", marks=needs_tasks)])
@pytest.mark.quick_for(
    ("sqlite", "runserver", "inline"),
    ("redis", "uvicorn", "inline"),
    ("postgres", "gunicorn", "tasks"),
)
def test_a_timer_fires_and_sweeps_run_with_no_set_up(
    project, store, children, tape, server, delivery
):
    env, address = project({"agent": (delivery, {})}), f"127.0.0.1:{free_port()}"
    if server == "gunicorn":
        site = sites.gunicorn(children, WSGI, env, "--preload")
    elif server == "uvicorn":
        site = sites.uvicorn(children, "tests.project.web:asgi", env)
    else:
        children.start("-m", "django", "runserver", "--noreload", address, env=env)
        site = sites.wait_for_site(f"http://{address}/")
    assert send(site, "hi", "agent", remind=0.5)[0] == 200
    [[late]] = tape.wait_for("late", timeout=15)
    assert 0 <= late < 4
    wait_until(lambda: "cleanup_expired" in store.storage.jobs.last_runs("cleanup_expired"))
    assert "Traceback" not in children.logs()


@pytest.mark.backends("postgres")
def test_a_killed_turn_is_resumed_and_a_stopping_server_releases_it(
    project, store, make_channel, children, tape
):
    env = project({"bot": ("inline", SERIAL | {"lock_ttl": 1})}, CHAT_STATE_SHUTDOWN_GRACE=0)
    site = sites.gunicorn(children, WSGI, env)
    with ThreadPoolExecutor() as pool:
        pool.submit(send, site, "slow", until="go")
        tape.wait_for("start")
        children.kill_all()

    sites.uvicorn(children, "tests.project.web:asgi", env)
    tape.wait_for("start", 2)
    children.last.terminate()
    children.last.wait(30)
    [turn] = store.storage.turns.unfinished(make_channel(**SERIAL).scope.conversation("c"))
    assert (turn.status, turn.deaths) == ("waiting", 1)

    tape.add("go")
    sites.gunicorn(children, WSGI, env)
    assert tape.wait_for("end") == [["slow"]]


@pytest.mark.backends("postgres")
@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_turn_waits_for_its_callers_transaction(project, store, children, tape, ending):
    env = project({"bot": ("inline", SERIAL)})
    site = sites.gunicorn(children, WSGI, env)
    sites.gunicorn(children, WSGI, env)  # Another process, which sees only the store.
    with ThreadPoolExecutor() as pool:
        response = pool.submit(send, site, "hi", view="slow")
        [[caller]] = tape.wait_for("dispatched")
        outlast(store, PAST_THE_GRACE if ending == "commit" else 0)
        started_early = tape.read("start")
        tape.add("ending", ending)
        assert (started_early, response.result()) == ([], (200, "queued"))
    if ending == "commit":
        assert [pid for _, _, pid, _ in tape.read("start")] == [caller]
    assert tape.wait_for("end", timeout=20) == [["hi"]]


@pytest.mark.backends("postgres")
def test_a_caller_keeps_its_turn_while_it_runs_an_older_one(make_channel, store, monkeypatch):
    monkeypatch.setattr(reservations, "_RENEW_EVERY", 0.02)
    bot = make_channel(**SERIAL)

    @bot.on_message
    def answer(thread, message):
        if message.text == "own":
            raise ZeroDivisionError
        _, own = store.storage.turns.unfinished(bot.scope.conversation(thread.conversation))
        wait_until(lambda: reservations.is_reserved(bot.setup, own, store.now() + 3600), 10)

    Admission(bot.setup, mention("older")).admit()
    with pytest.raises(ZeroDivisionError):
        bot.dispatch(mention("own"))
    assert len(bot.failed()) == 1


@needs_tasks
@pytest.mark.backends("postgres")
def test_task_workers_get_the_first_chance(project, store, children, tape):
    env = project(
        {"bot": ("tasks", SERIAL)},
        TASKS={"default": {"BACKEND": "django.tasks.backends.dummy.DummyBackend"}},
    )
    site = sites.gunicorn(children, WSGI, env)
    sent_at = time.monotonic()
    assert send(site, "no worker comes") == (200, "queued")
    [[_, _, _, started_at]] = tape.wait_for("start", timeout=20)
    assert started_at - sent_at >= 5


@pytest.mark.backends("postgres")
def test_opting_out_leaves_inline_channels_alone_and_the_status_says_so(
    project, make_channel, children, tape
):
    bots = {"agent": ("inline", SERIAL), "bot": ("background", SERIAL)}
    site = sites.gunicorn(children, WSGI, project(bots, CHAT_STATE_AUTO_RESUME=False))
    assert send(site, "hi", "agent", remind=0.5) == (200, "handled")
    inline, background = make_channel("agent", **SERIAL), make_channel("bot", **SERIAL)
    background.on_message(lambda thread, message: None)
    for number in (1, 2):  # Each takes a look of the watcher's, and the timer is due by the second.
        Admission(background.setup, mention(str(number))).admit()
        tape.wait_for("end", 1 + number)
    assert tape.read("late") == []
    assert (is_resumed(inline.setup), is_resumed(background.setup)) == (False, True)


REQUESTS = {
    "the test client": "Client().get('/')",
    "the async test client": "asyncio.run(AsyncClient().get('/'))",
    "a live server test": "setup_test_environment(); serve()",
    "a script's dispatch": "channels['bot'].dispatch(mention())",
    "a server": "serve()",
}


@pytest.mark.backends("sqlite")
def test_only_a_real_server_starts_it(project, children, tape):
    code = f"""
import asyncio, django
django.setup()
from django.core import mail
from django.test import AsyncClient, Client, RequestFactory
from django.test.utils import setup_test_environment
from chat_state.runtime.registry import channels
from chat_state.runtime.upkeep.watcher import watcher
from tests.project.bots import tape
from tests.project.web import wsgi
from tests.support.events import mention

def serve():
    wsgi(RequestFactory().get('/').environ, lambda status, headers: None).close()

for name, request in {REQUESTS!r}.items():
    exec(request)
    vars(mail).pop('outbox', None)
    if watcher._started_in:
        tape.add('started by', name)
"""
    assert children.start("-c", code, env=project({"bot": ("inline", {})})).wait(60) == 0
    assert tape.read("started by") == [["a server"]]

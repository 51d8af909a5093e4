"""SIGTERM, clients that give up, and a turn that kills its neighbours."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest

from chat_state.runtime.engine.admission import Admission
from chat_state.testing.helpers import outlast, wait_until
from tests.support import sites
from tests.support.events import mention
from tests.support.processes import die
from tests.support.servers import free_port

pytestmark = pytest.mark.backends("postgres")
SERIAL = {"concurrency": "serial"}


def test_sigterm_lets_a_turn_end_takes_no_new_one_and_releases_the_rest(
    backend, store, make_channel, children, tape
):
    channel = make_channel(**SERIAL)
    channel.on_message(lambda thread, message: tape.add("rerun", message.text, thread.attempt))
    for text, conversation in (("ends", "a"), ("new", "a"), ("hangs", "b")):
        event = mention(text, conversation=conversation, data={"until": text})
        Admission(channel.setup, event).admit()
    env = sites.project(
        backend, store, tape, {"bot": ("inline", SERIAL)}, CHAT_STATE_SHUTDOWN_GRACE=2
    )
    process = children.start("-m", "django", "resume_turns", env=env)
    tape.wait_for("start", 2)
    process.terminate()
    outlast(store, 0.2)
    tape.add("ends")
    assert process.wait(30) in (0, -signal.SIGTERM)
    [released] = store.storage.turns.unfinished(channel.scope.conversation("b"))
    assert (released.status, released.deaths, tape.read("end")) == ("waiting", 0, [["ends"]])
    assert (channel.resume(), sorted(tape.read("rerun"))) == (2, [["hangs", 2], ["new", 1]])


@pytest.mark.parametrize("middleware", [[], ["tests.project.web.sync_middleware"]])
def test_under_uvicorn_a_client_that_gives_up_is_answered_once(
    backend, store, children, tape, middleware
):
    env = sites.project(backend, store, tape, {"async": ("inline", SERIAL)}, MIDDLEWARE=middleware)
    site = sites.uvicorn(children, "tests.project.web:asgi", env)

    def give_up(number):
        with pytest.raises(TimeoutError):
            sites.fetch(f"{site}async?conversation={number}&text={number}", timeout=3)

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(give_up, range(20)))
    outlast(store, 0.5)
    tape.add("go")
    tape.wait_for("end", 20)
    assert sorted(int(text) for [text] in tape.read("reply")) == list(range(20))
    assert {attempt for _, attempt, *_ in tape.read("start")} == {1}


def test_a_turn_that_kills_its_process_fails_alone(make_channel, store, children, tape):
    def deploy():
        channel = make_channel(lock_ttl=1)
        channel.on_failure(lambda thread, failure: tape.add("told", failure.conversation))

        @channel.on_message
        def answer(thread, message):
            tape.add("start", thread.attempt)
            if thread.attempt < 3:
                wait_until(lambda: tape.read("start").count([thread.attempt]) == 8)
            if thread.conversation == "0":
                outlast(store, 0.3)
                die()
            outlast(store, 30 if thread.attempt < 3 else 0.3)

        return channel

    channel = deploy()
    for number in range(8):
        Admission(channel.setup, mention(conversation=str(number))).admit()
    while children.fork(lambda: deploy().resume()).was_killed():
        outlast(store, 1.1)
    assert [turn.conversation for turn in channel.failed()] == ["0"]
    assert (tape.read("told"), list(store.storage.turns.busy(channel.scope))) == ([["0"]], [])


SERVERS = {
    "uvicorn": lambda *site: sites.uvicorn(site[0], "tests.project.web:asgi", site[1]),
    "uvicorn, 2 workers": lambda *site: sites.uvicorn(
        site[0], "tests.project.web:asgi", site[1], "--workers=2"
    ),
    "gunicorn": lambda *site: sites.gunicorn(site[0], "tests.project.web:wsgi", site[1], "-w2"),
    "gunicorn, threads": lambda *site: sites.gunicorn(
        site[0], "tests.project.web:wsgi", site[1], "--threads=4", "--preload"
    ),
}


def running_turns(store, channel):
    turns = store.storage.turns
    return [turn for each in turns.busy(channel.scope) for turn in turns.unfinished(each)]


@pytest.mark.parametrize(
    ("server", "send"),
    [(server, send) for server in SERVERS for send in (os.kill, os.killpg)],
)
@pytest.mark.quick_for([os.kill])
def test_a_server_releases_the_turns_that_outlast_the_grace(
    backend, store, make_channel, children, tape, server, send
):
    settings = {"CHAT_STATE_SHUTDOWN_GRACE": 1, "CHAT_STATE_THREADS": {"background": 40}}
    env = sites.project(backend, store, tape, {"bot": ("background", SERIAL)}, **settings)
    site = SERVERS[server](children, env)
    for number in range(40):
        query = {"conversation": number, "text": number, "data": '{"work": 600}'}
        assert sites.fetch(f"{site}sync?{urlencode(query)}") == (200, "queued")
    tape.wait_for("start", 40)
    send(children.last.pid, signal.SIGTERM)
    children.last.wait(60)
    left = running_turns(store, make_channel(**SERIAL))
    assert Counter((turn.status, turn.deaths) for turn in left) == {("waiting", 0): 40}


def test_so_does_runserver(backend, store, make_channel, children, tape):
    env = sites.project(
        backend, store, tape, {"bot": ("background", SERIAL)}, CHAT_STATE_SHUTDOWN_GRACE=0
    )
    address = f"127.0.0.1:{free_port()}"
    process = children.start("-m", "django", "runserver", "--noreload", address, env=env)
    site = sites.wait_for_site(f"http://{address}/")
    sites.fetch(f"{site}sync?" + urlencode({"conversation": 1, "text": 1, "data": '{"work": 600}'}))
    tape.wait_for("start")
    process.terminate()
    assert process.wait(30) == -signal.SIGTERM
    assert [turn.status for turn in running_turns(store, make_channel())] == ["waiting"]


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("before", ["import django; django.setup()", sites.DISPATCH])
def test_a_process_that_runs_no_turn_dies_of_sigterm_in_a_long_query(
    backend, store, children, tape, before
):
    code = f"""{before}
from django.db import connection
from tests.project.bots import tape
connection.ensure_connection()
connection.connection.create_function("begun", 0, lambda: tape.add("querying"))
forever = "WITH RECURSIVE n(i) AS (SELECT begun() UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n"
connection.cursor().execute(forever)"""
    env = sites.project(backend, store, tape, {"bot": ("inline", SERIAL)})
    process = children.start("-c", code, env=env)
    tape.wait_for("querying")
    process.terminate()
    assert process.wait(20) == -signal.SIGTERM


def test_under_gevent_sigterm_lets_a_request_end_and_releases_the_turns(
    backend, store, make_channel, children, tape
):
    pytest.importorskip("gevent")
    bots = {"bot": ("background", SERIAL)}
    env = sites.project(backend, store, tape, bots, CHAT_STATE_SHUTDOWN_GRACE=0)
    site = sites.gunicorn(children, "tests.project.web:wsgi", env, "-k", "gevent")
    sites.fetch(f"{site}sync?" + urlencode({"conversation": 1, "text": 1, "data": '{"work": 600}'}))
    tape.wait_for("start")
    first = make_channel(**SERIAL).scope.conversation("1")
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(sites.fetch, f"{site}slow?conversation=2&text=2")
        tape.wait_for("dispatched"), children.last.terminate()
        wait_until(lambda: [t.status for t in store.storage.turns.unfinished(first)] == ["waiting"])
        tape.add("ending", "rollback")
        assert slow.result() == (200, "queued")
    assert children.last.wait(60) == 0 and "Error" not in children.logs()


def test_under_gevent_an_async_handler_is_refused_and_the_site_goes_on(
    backend, store, make_channel, children, tape
):
    pytest.importorskip("gevent")
    env = sites.project(backend, store, tape, dict.fromkeys(("async", "bot"), ("inline", SERIAL)))
    site = sites.gunicorn(children, "tests.project.web:wsgi", env, "-k", "gevent")
    tape.add("go")
    assert sites.fetch(f"{site}sync?channel=async&conversation=c&text=a")[0] == 500
    assert "gunicorn -k gthread" in make_channel("async").failed()[0].error
    assert children.logs().count("gunicorn -k gthread") > children.logs().count("Configured: Async")
    assert sites.fetch(f"{site}orm") == (200, "0")
    assert sites.fetch(f"{site}sync?conversation=c&text=a") == (200, "handled")

"""Poolers, preloading and ASGI: all turns run, and connections and threads stay bounded."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connections

from chat_state.process.threads import handler_pool
from chat_state.stores.database.side_connections import MAX_CONNECTIONS
from chat_state.testing.helpers import wait_until
from tests.support import sites
from tests.support.servers import PgBouncer

pytestmark = pytest.mark.backends("postgres")
BOTS = {"bot": ("inline", {"concurrency": "serial"})}
CONVERSATIONS = [f"c{number}" for number in range(6)]
# The connections with which each process looks for due turns, and with which one of them sweeps.
RESUME = SWEEP = 1


def open_connections():
    with connections["postgres"].cursor() as cursor:
        cursor.execute(
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
            "AND backend_type = 'client backend' AND pid != pg_backend_pid()"
        )
        return cursor.fetchone()[0]


@pytest.fixture
def environment(backend, store, tape):
    def make(database=None, **settings):
        databases = {"default": connections["postgres"].settings_dict | (database or {})}
        return sites.project(backend, store, tape, BOTS, DATABASES=databases, **settings)

    wait_until(lambda: open_connections() == 0)
    return make


@pytest.fixture
def load(tape, make_channel):
    """Sends 60 messages, six at a time, and returns the most connections seen."""

    def converse(url, conversation):
        for number in range(10):
            status, _ = sites.fetch(f"{url}?conversation={conversation}&text={number}")
            assert status == 200

    def run(url):
        most = [0]
        with ThreadPoolExecutor(6) as pool:
            talks = [pool.submit(converse, url, each) for each in CONVERSATIONS]
            wait_until(
                lambda: most.append(open_connections()) or len(tape.read("end")) == 60, timeout=90
            )
        assert [talk.result() for talk in talks] == [None] * 6
        for conversation in CONVERSATIONS:
            assert sorted(make_channel().thread(conversation).state()) == list("0123456789")
        return max(most)

    return run


def test_pgbouncer_in_transaction_mode(environment, children, load):
    with sites.need(PgBouncer)(connections["postgres"].settings_dict) as bouncer:
        env = environment({"PORT": bouncer.port, "HOST": "127.0.0.1", "ATOMIC_REQUESTS": False})
        site = sites.gunicorn(children, "tests.project.web:wsgi", env, "--threads", "6")
        assert load(f"{site}sync") <= 2


def test_a_pool_of_two_under_atomic_requests(environment, children, load):
    options = {"pool": {"min_size": 2, "max_size": 2}, "server_side_binding": True}
    env = environment({"OPTIONS": options, "ATOMIC_REQUESTS": True})
    site = sites.gunicorn(children, "tests.project.web:wsgi", env, "--threads", "6")
    assert load(f"{site}sync") <= 2 + 2 + 1 + RESUME + SWEEP


@pytest.mark.parametrize("route", ["sync", "async"])
def test_psycopg2(backend, store, tape, children, tmp_path, route):
    pytest.importorskip("psycopg2")
    (tmp_path / "psycopg.py").write_text("raise ImportError")  # Django then takes psycopg2.
    bots = BOTS | {"async": ("background", {"concurrency": "serial"})}
    env = sites.project(backend, store, tape, bots) | {"PYTHONPATH": str(tmp_path)}
    site = sites.uvicorn(children, "tests.project.web:asgi", env)
    tape.add("go")
    with ThreadPoolExecutor(6) as pool:
        urls = (f"{site}{route}?conversation=c{n % 6}&text={n}" for n in range(30))
        assert {status for status, _ in pool.map(sites.fetch, urls)} == {200}
    wait_until(lambda: len(tape.read("end")) == 30)
    assert sorted(int(text) for [text] in tape.read("end")) == [*range(30)]
    assert "Traceback" not in children.logs()


def test_gunicorn_with_preload(environment, children, load):
    env = environment({"CONN_MAX_AGE": None, "ATOMIC_REQUESTS": True})
    site = sites.gunicorn(children, "tests.project.web:preloaded()", env, "--preload", "-w", "3")
    assert load(f"{site}sync") <= 3 * (3 + RESUME) + 1 + SWEEP


def test_asgi_with_a_sync_middleware_and_work_after_the_response(environment, children, load):
    env = environment(MIDDLEWARE=["tests.project.web.sync_middleware"])
    site = sites.uvicorn(children, "tests.project.web:asgi", env)
    assert load(f"{site}later") <= len(CONVERSATIONS) + MAX_CONNECTIONS
    assert int(sites.fetch(f"{site}threads")[1]) <= MAX_CONNECTIONS + handler_pool.limit
    wait_until(lambda: open_connections() <= RESUME)
    assert "Traceback" not in children.logs()

"""Starts real web servers and Celery workers, and talks to them."""

from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from chat_state.testing.helpers import wait_until
from tests.support import backends
from tests.support.servers import free_port

WORKER = ("worker", "--without-mingle", "--without-gossip", "--without-heartbeat", "-l", "info")
DISPATCH = (
    "import django; django.setup(); from chat_state.runtime.registry import channels; "
    "from tests.support.events import mention; print(channels['bot'].dispatch(mention()))"
)


def need(server):
    if reason := server.missing():
        pytest.skip(f"{server.__name__} {reason}")
    return server


def project(backend, store, tape, bots, **settings):
    """The environment of tests.project, on the same store as the test."""
    own = {
        "INSTALLED_APPS": ["chat_state", "tests.project"],
        "ROOT_URLCONF": "tests.project.web",
        "MIDDLEWARE": [],
        "TAPE": str(tape.path),
        "BOTS": bots,
        "LOGGING": {
            "version": 1,
            "disable_existing_loggers": False,
            "handlers": {"console": {"class": "logging.StreamHandler", "level": "ERROR"}},
            "loggers": {"django.request": {"handlers": ["console"]}},
        },
    }
    return backends.child_environment(backend, store.key_prefix, **own | settings)


def fetch(url, body=None, headers=None, timeout=60):
    try:
        with urlopen(Request(url, body, headers or {}), timeout=timeout) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def wait_for_site(url, process=None):
    def answers():
        assert process is None or process.poll() is None, "The server has ended"
        try:
            return fetch(url)
        except OSError:
            return None

    wait_until(answers, 90)
    return url


def gunicorn(children, app, env, *options):
    address = f"127.0.0.1:{free_port()}"
    children.start("-m", "gunicorn", "-b", address, "--no-control-socket", *options, app, env=env)
    return wait_for_site(f"http://{address}/", children.last)


def uvicorn(children, app, env, *options):
    port = free_port()
    children.start("-m", "uvicorn", "--port", str(port), "--no-access-log", *options, app, env=env)
    return wait_for_site(f"http://127.0.0.1:{port}/", children.last)


def celery(children, app, env, *command):
    ready = children.logs().count(" ready.")
    process = children.start("-m", "celery", "-A", app, *command, env=env | {"C_FORCE_ROOT": "1"})
    if "worker" in command:
        wait_until(lambda: children.logs().count(" ready.") > ready, 90)
    return process

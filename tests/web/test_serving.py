"""Open streams on real servers: the threads that they hold, and their end after a sign-out."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection
from time import monotonic
from urllib.parse import quote, urlsplit

import pytest

from chat_state.contrib.pages.following import RECONNECT
from chat_state.testing.helpers import wait_until
from tests.support import sites
from tests.support.servers import free_port
from tests.web.pages import said

pytestmark = pytest.mark.backends("postgres")
SITE, TOKEN = "tests.web.plain_site", "a" * 32
SERVERS = {
    "uvicorn": (),
    "sync": (),
    "2 threads": ("--threads", "2"),
    "8 threads": ("--threads", "8"),
    "2 x 32 threads": ("-w", "2", "--threads", "32"),
    "gevent": ("-k", "gevent"),
}


@pytest.fixture
def start(backend, store, tape, children, tmp_path):
    def start(server, **settings):
        settings = {
            "INSTALLED_APPS": ["chat_state"],
            "ROOT_URLCONF": SITE,
            "MIDDLEWARE": [
                "django.contrib.sessions.middleware.SessionMiddleware",
                f"{SITE}.member_middleware",
            ],
            "SESSION_ENGINE": "django.contrib.sessions.backends.file",
            "SESSION_FILE_PATH": str(tmp_path),
        } | settings
        env, port = sites.project(backend, store, tape, {}, **settings), free_port()
        if server == "uvicorn":
            return sites.uvicorn(children, f"{SITE}:asgi", env)
        if server in SERVERS:
            return sites.gunicorn(children, f"{SITE}:wsgi", env, *SERVERS[server])
        if server == "runserver":
            children.start("-m", "django", "runserver", "--noreload", f"127.0.0.1:{port}", env=env)
        elif server.endswith("pywsgi"):
            patch = "" if "unpatched" in server else "from gevent import monkey; monkey.patch_all()"
            serve = f"WSGIServer(('127.0.0.1', {port}), wsgi).serve_forever()"
            imports = f"from gevent.pywsgi import WSGIServer; from {SITE} import wsgi"
            children.start("-c", f"{patch}\n{imports}\n{serve}", env=env)
        else:
            children.start("-c", f"import {SITE} as s; s.serve_in_a_pool({port}, 4)", env=env)
        return sites.wait_for_site(f"http://127.0.0.1:{port}/", children.last)

    return start


@pytest.fixture
def ask(tape):
    """Makes a request, and gives its response once the headers have come."""

    def ask(site, route, body=None, user="", session=""):
        connection = HTTPConnection(urlsplit(site).netloc, timeout=40)
        stack.callback(connection.close)
        cookie = f"csrftoken={TOKEN}; sessionid={session}"
        headers = {"X-User": user, "X-CSRFToken": TOKEN, "Cookie": cookie}
        connection.request(
            "POST" if body else "GET", f"/{route}", body and json.dumps(body), headers
        )
        response = stack.enter_context(connection.getresponse())
        response.connection = connection
        return response

    with ExitStack() as stack:
        yield ask
        tape.add("go on")


def streams_of(chat):
    run = {"threadId": chat, "runId": "r"}
    return [
        (f"chat/widget/{chat}/events", None),
        (f"chat/ai/{chat}/stream", None),
        ("chat/ag-ui", run),
    ]


def read_until(response, words):
    while words not in (line := response.readline().decode()):
        assert line, f"The stream ended before {words}"


@pytest.mark.parametrize(
    "server", ["sync", "2 threads", "2 x 32 threads", "unknown", "unpatched pywsgi"]
)
@pytest.mark.quick_for(["sync"], ["2 threads"], ["unknown"], ["unpatched pywsgi"])
def test_open_chats_leave_the_site_a_thread(start, ask, server):
    site, pages = start(server), 130 if "32" in server else 6

    def open_page(number):
        user, message = f"user{number}", {"id": "1", "text": "away" if number % 2 else "Hi"}
        assert ask(site, "chat/widget/c/send", message, user).read().count(b"queued")
        responses = (ask(site, *each, user) for each in streams_of("c"))
        # That worker waits for each client to close its connection.
        return [(each.status, each.read() if server == "sync" else b"") for each in responses]

    with ThreadPoolExecutor(6) as pool:
        opened = [*pool.map(open_page, range(pages))]
    assert {status for page in opened for status, _ in page} == {200}
    assert sites.fetch(site, timeout=20)[0] == 200
    if server == "sync":
        assert all(RECONNECT in body.decode() for page in opened for _, body in page[1:])


@pytest.mark.parametrize("server", ["8 threads", "runserver", "gevent", "pywsgi"])
def test_several_answers_stream_to_their_end_and_a_retry_holds_no_thread(start, ask, tape, server):
    site = start(server)
    ask(site, "chat/widget/away/send", {"id": "1", "text": "away"}, "ann").read()
    wait_until(lambda: b'"retrying"' in ask(site, "chat/widget/away/events", user="ann").read())
    bodies = ({"id": str(number), "messages": [said("Hi")]} for number in range(6))
    streams = [ask(site, "chat/ai", body, "ann") for body in bodies]
    [read_until(stream, "One") for stream in streams]
    tape.add("go on")
    assert all(b'"finish"' in stream.read() for stream in streams)


@pytest.mark.parametrize("tries", [200, pytest.param(2000, marks=pytest.mark.volume)])
def test_one_visitor_holds_20_streams_and_they_hold_no_thread(start, ask, tries):
    site = start("uvicorn")
    route, before = "chat/widget/c/events", int(sites.fetch(site)[1])
    held = [ask(site, route, user=user) for user in ("ann", "bob", "eve") for _ in range(20)]
    [read_until(stream, "data:") for stream in held]
    headers = {"X-User": "eve"}
    assert {sites.fetch(site + route, None, headers)[0] for _ in range(tries)} == {429}
    assert ask(site, route, user="dan").status == 200
    wait_until(lambda: int(sites.fetch(site)[1]) < before + 30)
    held[-1].connection.close()
    wait_until(lambda: ask(site, route, user="eve").status == 200)


@pytest.mark.parametrize("server", ["uvicorn", "8 threads"])
@pytest.mark.parametrize("every", [0.2, pytest.param(20, marks=pytest.mark.volume)])
def test_each_stream_ends_after_a_sign_out_and_not_before(start, ask, tape, server, every):
    site = start(server, **{"CHECK_EVERY": every} if every < 20 else {})
    opened = {}
    for name in ("bob", "ann"):
        session = sites.fetch(f"{site}in/{name}")[1]
        ask(site, "chat/widget/%C3%A9/send", {"id": "1", "text": "Hi"}, session=session).read()
        routes = streams_of("é") if name == "ann" else streams_of("é")[1:2]
        opened[name] = [ask(site, quote(route), body, session=session) for route, body in routes]
        [read_until(stream, "One") for stream in opened[name]]
    ask(site, "out", session=session).read()
    signed_out_at = monotonic()
    widget, *others = (stream.read().decode() for stream in opened["ann"])
    assert monotonic() - signed_out_at < 30
    assert "two" not in widget and all(RECONNECT in each for each in others)
    tape.add("go on")
    assert b'"finish"' in opened["bob"][0].read()

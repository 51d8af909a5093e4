"""An open chat keeps no session alive, and visitors cannot take all streams."""

from time import monotonic
from types import SimpleNamespace

import pytest
from django.contrib.sessions.backends.cache import SessionStore
from django.test import Client

from chat_state.contrib import web
from chat_state.contrib.pages import sign_out
from chat_state.contrib.pages.following import RECONNECT
from tests.web.pages import User, events, said

pytestmark = pytest.mark.backends("postgres")
EVENTS = "/chat/widget/c/events"


def note_activity(get_response):
    def middleware(request):
        request.session["last_seen"] = monotonic()
        return get_response(request)

    return middleware


def sign_in_by_header(get_response):
    def middleware(request):
        request.user = SimpleNamespace(is_authenticated=bool(request.headers.get("X-User")))
        return get_response(request)

    return middleware


@pytest.fixture
def deploy(make_site, settings, gate):
    def deploy(identify, *middleware, engine="cache"):
        bot = make_site({"identify": identify})
        bot.on_message(lambda thread, message: gate.wait() or thread.reply("Hello"))
        own = (f"{__name__}.{each.__name__}" for each in middleware)
        settings.MIDDLEWARE = ["django.contrib.sessions.middleware.SessionMiddleware", *own]
        settings.SESSION_ENGINE = f"django.contrib.sessions.backends.{engine}"

    sign_out._handler.cache_clear()  # Its middleware keeps the session engine that it began with.
    yield deploy
    sign_out._handler.cache_clear()
    gate.open()


@pytest.fixture
def saves(monkeypatch, settings):
    settings.SESSION_SAVE_EVERY_REQUEST, saves, save = True, [], SessionStore.save
    monkeypatch.setattr(SessionStore, "save", lambda *a, **k: saves.append(save(*a, **k)))
    return saves


@pytest.mark.parametrize("middleware", [(), (note_activity,)])
def test_the_sign_out_check_saves_no_session(deploy, ann, saves, monkeypatch, middleware):
    checks = []

    def identify(request):
        checks.extend([1] * sign_out.is_check(request))
        return web.visitor(request)

    deploy(identify, *middleware)
    monkeypatch.setattr(sign_out, "CHECK_EVERY", 0.05)
    ann.send("Hi")
    response = ann.get("stream")
    saves.clear()
    assert any(len(checks) > 2 for _ in response.streaming_content)
    response.close()
    assert saves == []


def test_the_widget_renews_a_session_only_when_its_user_acts(deploy, ann, saves):
    deploy(web.visitor)
    key = ann.page()["key"]
    saves.clear()
    assert (ann.page()["key"], saves) == (key, [])
    ann.send("Hi")
    assert saves


def by_name_in_session(request):
    return request.session.get("name")


@pytest.mark.parametrize("csrf_in_session", [False, True])
@pytest.mark.parametrize("identify", [by_name_in_session, web.visitor])
def test_a_late_answer_undoes_no_sign_in(deploy, ann, saves, settings, identify, csrf_in_session):
    """A read may be answered after a sign-in in another tab has given the browser new cookies."""
    deploy(identify)
    settings.CSRF_USE_SESSIONS = csrf_in_session
    (session := SessionStore()).update({"name": "ann"}), session.save()
    ann.client.cookies["sessionid"] = session.session_key
    headers = {"X-Chat-User": ann.client.get("/chat/session").json()["user"]}
    before = ann.client.get(EVENTS, headers=headers)
    before.close(), session.cycle_key()
    after = ann.client.get(EVENTS, headers=headers)
    assert (before.status_code, after.status_code) == (200, 403)
    assert ([*before.cookies], [*after.cookies]) == ([], [])


@pytest.mark.parametrize("engine", ["cache", "signed_cookies"])
@pytest.mark.parametrize("cookie", [None, "a" * 32])
def test_a_refusal_makes_no_new_visitor(deploy, ann, engine, cookie):
    deploy(web.visitor, engine=engine)
    if cookie:
        ann.client.cookies["sessionid"] = cookie
    refused = ann.client.get(EVENTS, headers={"X-Chat-User": "earlier"})
    assert refused.json()["code"] == "other_user" and "X-Chat-User" not in refused
    # A signed cookie that cannot be read has not been made void by a sign-in, and is replaced.
    assert ("sessionid" in refused.cookies) == bool(cookie and engine == "signed_cookies")


def by_session_key(request):
    if not request.session.exists(request.session.session_key):
        request.session.create()
    return request.session.session_key


@pytest.mark.parametrize("cookie", [None, "a" * 32])
@pytest.mark.parametrize(
    ("identify", "engine"),
    [(web.visitor, "cache"), (web.visitor, "signed_cookies"), (by_session_key, "cache")],
)
def test_a_stream_waits_only_once_its_session_has_come_back(
    deploy, ann, gate, monkeypatch, identify, engine, cookie
):
    monkeypatch.setattr(sign_out, "CHECK_EVERY", 600)
    deploy(identify, engine=engine)
    if cookie:
        ann.client.cookies["sessionid"] = cookie
    first = ann.ai(said("Hi"))
    sent = "".join(next(first.streaming_content, b"").decode() for _ in range(4))
    first.close()
    assert RECONNECT in sent
    resumed = ann.get("stream")
    next(resumed.streaming_content)
    gate.open()
    assert [*events(resumed)][-1]["type"] == "finish"


def test_a_quarter_of_the_streams_is_kept_for_signed_in_users(deploy, settings):
    deploy(web.visitor, sign_in_by_header)
    settings.CHAT_STATE_MAX_STREAMS = 8
    visitors = [Client(headers={"Host": "127.0.0.1"}) for _ in range(7)]
    [each.get("/chat/session") for each in visitors]
    held = [each.get(EVENTS) for each in (*visitors, *(User().client for _ in range(3)))]
    [each.close() for each in held]
    assert [each.status_code for each in held] == [*[200] * 6, 503, 200, 200, 503]

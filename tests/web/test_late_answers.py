"""An open page's requests cross a sign-in in another tab, a sign-out, or a new SECRET_KEY."""

import pytest
from django.contrib import admin
from django.contrib.auth import get_user_model, login, logout
from django.contrib.sessions.models import Session
from django.http import HttpResponse
from django.test import Client
from django.urls import path

from chat_state.contrib import web
from chat_state.contrib.pages import signed_in
from tests import settings as defaults

pytestmark = pytest.mark.backends("postgres")
EVENTS = "/chat/widget/c/events?poll=1"
INBOX = "/admin/chat_state/inbox/?seen="


def sign_in(request, name):
    new = {"is_staff": True, "is_superuser": True}
    login(request, get_user_model().objects.get_or_create(username=name, defaults=new)[0])
    return HttpResponse()


def note_activity(get_response):
    def middleware(request):
        request.session["seen"] = request.session.get("seen", 0) + 1
        return get_response(request)

    return middleware


@pytest.fixture
def deploy(make_site, settings):
    def deploy(identify=signed_in, engine="db", **more):
        make_site({"identify": identify}).on_message(lambda thread, message: None)
        settings.MIDDLEWARE = defaults.MIDDLEWARE
        settings.ALLOWED_HOSTS = ["127.0.0.1", "testserver"]
        settings.SESSION_ENGINE = f"django.contrib.sessions.backends.{engine}"
        settings.ROOT_URLCONF.urlpatterns += [
            path("in/<name>", sign_in),
            path("who", lambda request: HttpResponse(request.user.get_username())),
            path("admin/", admin.site.urls),
        ]
        for name, value in more.items():
            setattr(settings, name, value)
        return Client(enforce_csrf_checks=True)

    return deploy


def who(browser):
    return browser.get("/who").content.decode()


def headers_of(browser):
    told = browser.get("/chat/session").json()
    return {"X-Chat-User": told["user"], "X-CSRFToken": told["csrf_token"]}


def crossing(browser, request, name="bob"):
    """A request leaves with the old cookies, and is served and answered after a sign-in."""
    tab = Client(enforce_csrf_checks=True)
    tab.cookies.load({key: each.value for key, each in browser.cookies.items()})
    browser.get(f"/in/{name}")
    late = request(tab)
    if late.streaming:
        late.close()
    browser.cookies.update(late.cookies)
    return late


@pytest.mark.parametrize("engine", ["db", "cache", "cached_db", "signed_cookies"])
def test_rotating_the_secret_key_signs_nobody_out(deploy, settings, engine):
    browser = deploy(engine=engine)
    browser.get("/in/ann")
    headers = headers_of(browser)
    settings.SECRET_KEY_FALLBACKS, settings.SECRET_KEY = [settings.SECRET_KEY], "a new key"
    poll = browser.get("/chat/chats", headers=headers)
    assert (poll.status_code, poll["X-Chat-User"]) == (200, headers["X-Chat-User"])
    assert who(browser) == "ann"


def test_a_refusal_keeps_the_cookie_that_a_new_secret_key_has_replaced(deploy, settings):
    browser = deploy()
    browser.get("/in/ann")
    settings.SECRET_KEY_FALLBACKS, settings.SECRET_KEY = [settings.SECRET_KEY], "a new key"
    assert browser.get(EVENTS, headers={"X-Chat-User": "bob's"}).status_code == 403
    assert who(browser) == "ann"


@pytest.mark.parametrize("route", [EVENTS, "/chat/chats", "/chat/session", "/chat/ai/c/messages"])
def test_a_late_read_does_not_bring_back_the_last_user(deploy, route):
    browser = deploy(engine="signed_cookies", SESSION_SAVE_EVERY_REQUEST=True)
    browser.get("/in/ann")
    headers = headers_of(browser)
    assert crossing(browser, lambda tab: tab.get(route, headers=headers)).status_code == 200
    assert who(browser) == "bob"


def test_a_visitors_late_read_undoes_no_sign_in(deploy):
    browser = deploy(web.visitor)
    headers = headers_of(browser)
    crossing(browser, lambda tab: tab.get("/chat/session", headers=headers))
    assert who(browser) == "bob"


def test_a_visitors_late_download_undoes_no_sign_in(deploy):
    browser = deploy(web.visitor)
    headers_of(browser)
    crossing(browser, lambda tab: tab.get(f"/chat/chats/c/files/{'a' * 32}"))
    assert who(browser) == "bob"


def test_a_late_refusal_with_no_cookie_undoes_no_sign_in(deploy):
    browser = deploy(web.visitor)
    late = crossing(browser, lambda tab: tab.get(EVENTS, headers={"X-Chat-User": "earlier"}))
    assert late.json()["code"] == "other_user"
    assert who(browser) == "bob"


@pytest.mark.parametrize("engine", ["db", "signed_cookies"])
def test_an_earlier_visitors_tab_does_not_write_to_the_next_session(deploy, engine):
    browser = deploy(web.visitor, engine)
    earlier = headers_of(browser)
    browser.cookies.clear(), browser.get("/in/ann")
    late = browser.get(EVENTS, headers=earlier)
    assert late.json()["code"] == "other_user"
    assert "sessionid" not in late.cookies and "X-Chat-User" not in late
    assert headers_of(browser)["X-Chat-User"] != earlier["X-Chat-User"]


def test_a_request_has_one_visitor_although_it_names_another(rf):
    request = rf.get("/", headers={"X-Chat-User": "earlier"})
    request.session = {}
    assert (web.visitor(request), request.session) == (web.visitor(request), {})


@pytest.mark.parametrize("csrf_in_session", [False, True])
def test_a_late_csrf_refusal_undoes_no_sign_in(deploy, csrf_in_session):
    browser = deploy(web.visitor, CSRF_USE_SESSIONS=csrf_in_session)
    headers = headers_of(browser)
    arguments = "/chat/widget/c/send", {"id": "1", "text": "Hi"}, "application/json"
    assert crossing(browser, lambda tab: tab.post(*arguments, headers=headers)).status_code == 403
    assert who(browser) == "bob"


def test_the_inboxs_late_poll_undoes_no_sign_in(deploy):
    browser = deploy()
    browser.get("/in/ann")
    assert crossing(browser, lambda tab: tab.get(INBOX)).status_code == 302
    assert who(browser) == "bob"


def test_the_inboxs_poll_puts_off_no_idle_timeout(deploy):
    browser = deploy(SESSION_SAVE_EVERY_REQUEST=True)
    browser.get("/in/ann")
    before = Session.objects.get(pk=browser.cookies["sessionid"].value).expire_date
    assert browser.get(INBOX).status_code == 200
    assert Session.objects.get(pk=browser.cookies["sessionid"].value).expire_date == before


def test_refused_polls_do_not_each_store_a_session(deploy):
    browser = deploy(CSRF_USE_SESSIONS=True)
    browser.cookies["sessionid"] = "a" * 32
    before = Session.objects.count()
    for _ in range(10):
        assert browser.get(EVENTS).json()["code"] == "signed_out"
    assert Session.objects.count() == before


def test_a_refusal_names_the_user_whose_session_is_not_lost(deploy):
    browser = deploy(MIDDLEWARE=[*defaults.MIDDLEWARE, f"{__name__}.note_activity"])
    browser.get("/in/bob")
    assert "X-Chat-User" in browser.get(EVENTS, headers={"X-Chat-User": "ann's"})


def test_a_late_session_answer_keeps_the_new_csrf_secret(deploy):
    browser = deploy(engine="signed_cookies")
    browser.get("/in/ann")
    old = browser.cookies["csrftoken"].value
    crossing(browser, lambda tab: tab.get("/chat/session"))
    assert browser.cookies["csrftoken"].value != old


def test_a_sign_out_in_a_refused_request_holds(deploy):
    browser = deploy(logout, engine="signed_cookies")  # As identify, or as a middleware would.
    browser.get("/in/ann")
    assert browser.get(EVENTS).json()["code"] == "signed_out"
    assert who(browser) == ""

"""A page can tell who is signed in, and gets a CSRF token under any setting."""

import json
import subprocess
import sys

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.test import Client, RequestFactory

from chat_state import TranscriptsConfig
from chat_state.contrib import web
from chat_state.contrib.pages.identity import user_tag_for
from tests.crowds.test_isolation import TENANTS, TENANTS_ENGINE
from tests.support import backends
from tests.support.processes import ROOT
from tests.web.pages import User, said, urlconf

pytestmark = pytest.mark.backends("postgres")
SESSIONS = "django.contrib.sessions.middleware.SessionMiddleware"
CSRF = "django.middleware.csrf.CsrfViewMiddleware"


@pytest.fixture
def bot(make_site):
    bot = make_site(delivery="inline")
    bot.on_message(lambda thread, message: thread.reply("Hello"))
    return bot


def test_a_request_that_was_made_for_another_user_does_nothing(bot, ann):
    tag, eve = ann.client.get("/chat/session").json()["user"], User("eve")
    responses = [ann.get(), ann.get(count="x"), ann.post("ai/c/stop")]
    assert {response["X-Chat-User"] for response in responses} == {tag}
    body, headers = {"id": "c", "messages": [said("Hi")]}, {"X-Chat-User": tag}
    refused = eve.post("ai", body, headers=headers)
    assert (refused.status_code, refused.json()["code"]) == (403, "other_user")
    assert refused["X-Chat-User"] not in (tag, "eve")
    refused = User("").post("ai", body, headers=headers)
    assert (refused.json()["code"], "X-Chat-User" in refused) == ("signed_out", False)
    assert list(bot.conversations()) == []
    assert ann.post("widget/c/send", {"id": "1", "text": "Hi"}, headers=headers).status_code == 200


@pytest.mark.parametrize("middleware", [[SESSIONS], [SESSIONS, CSRF]])
@pytest.mark.parametrize(
    "changed",
    [{"CSRF_USE_SESSIONS": True}, {"CSRF_COOKIE_HTTPONLY": True, "CSRF_HEADER_NAME": "HTTP_X_A_B"}],
)
def test_the_token_works_under_any_csrf_setting(bot, settings, middleware, changed):
    engine = {"SESSION_ENGINE": "django.contrib.sessions.backends.signed_cookies"}
    for name, value in (changed | engine | {"MIDDLEWARE": middleware}).items():
        setattr(settings, name, value)
    client = Client(enforce_csrf_checks=True, headers={"X-User": "ann", "Host": "127.0.0.1"})
    given = client.get("/chat/session").json()
    statuses = [
        client.post("/chat/ai/c/stop", {}, "application/json", headers=headers).status_code
        for headers in ({}, {given["csrf_header"]: given["csrf_token"]})
    ]
    assert statuses == [403, 200]


def test_a_page_is_rendered_with_the_tag_that_its_routes_will_give(bot, ann, settings):
    def request(user, **more):
        return RequestFactory().get("/", headers={"X-User": user, "Host": "127.0.0.1"}, **more)

    tag = ann.get()["X-Chat-User"]
    for prefix in ("/chat/", "/chat", "http://127.0.0.1/chat/"):
        assert user_tag_for(request("ann"), prefix) == tag
    assert user_tag_for(request("ann", SCRIPT_NAME="/shop"), "/shop/chat/") == tag
    for user, prefix in [("", "/chat/"), ("ann", "/other/"), ("ann", "//other.test/chat/")]:
        assert user_tag_for(request(user), prefix) == ""
    settings.ROOT_URLCONF, visit = urlconf(bot, identify=web.visitor), request("")
    visit.session = {}
    assert user_tag_for(visit, "/chat/") == user_tag_for(visit, "/chat/") != ""


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("show_tools", "look_up", r"show_tools=\['look_up'\]"),
        ("show_tools", [print], "names"),
        ("show_tools", None, "names"),
        ("show_reasoning", "no", "True or False"),
        ("rate", 0, "at least 1"),
        ("rate", True, "whole number"),
        ("rate", "60/m", "whole number"),
    ],
)
def test_a_bad_option_is_named(make_channel, option, value, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        web.urls(make_channel(transcripts=TranscriptsConfig()), **{option: value})


@pytest.mark.parametrize("users", ["TENANT_APPS", "SHARED_APPS"])
def test_users_of_two_tenants_share_no_chat(backend, store, users):
    pytest.importorskip("django_tenants")
    site = "tests.web.tenant_site"
    apps = {name: [*TENANTS[name], "django.contrib.auth"] for name in ("INSTALLED_APPS", users)}
    env = backends.child_environment(
        backend,
        store.key_prefix,
        DATABASES={"default": connections[backend].settings_dict | TENANTS_ENGINE},
        ROOT_URLCONF=site,
        MIDDLEWARE=[f"{site}.tenant_middleware"],
        **TENANTS | apps,
    )
    command = [sys.executable, "-c", f"import django, {site} as s; django.setup(); s.main()"]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    apart = {"a": ["a", "a:1 of a"], "b": ["b", "b:1 of b"]}
    one_person = {"a": ["a", "1 of 1"], "b": ["a", "1 of 1", "b", "1 of 1"]}
    assert json.loads(done.stdout) == (apart if users == "TENANT_APPS" else one_person)

"""One browser and a few servers for all of these tests. Each test has users of its own."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from uuid import uuid4

import pytest

from tests.support import sites
from tests.support.chromium import chromium, new_context
from tests.support.processes import ROOT, Children, Tape

# Neither lets a script read the CSRF token from a cookie, and one has no CsrfViewMiddleware.
ASGI = {"CSRF_USE_SESSIONS": True, "CSRF_HEADER_NAME": "HTTP_X_OUR_TOKEN"}
WSGI = {
    "CSRF_COOKIE_HTTPONLY": True,
    "MIDDLEWARE": [
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "tests.browser.site.cut_streams",
    ],
}
APPS = ("auth", "contenttypes", "sessions", "staticfiles")
PREPARE = """
import django
from django.core.management import call_command

django.setup()
call_command("migrate", verbosity=0)
call_command("collectstatic", interactive=False, verbosity=0)
"""


class Site:
    def __init__(self, folder, children):
        self.static, self.tape = folder / "static", Tape(folder / "tape")
        self._folder, self._children = folder, children
        self.url = cache(self._start)
        subprocess.run([sys.executable, "-c", PREPARE], env=self._env(), cwd=ROOT, check=True)
        # Only the names with hashes are served, as under WHITENOISE_KEEP_ONLY_HASHED_FILES.
        for name in json.loads((self.static / "staticfiles.json").read_text())["paths"]:
            (self.static / name).unlink()

    def _env(self, **more):
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{self._folder}/db.sqlite3"}
        database["OPTIONS"] = {"timeout": 60, "transaction_mode": "IMMEDIATE"}
        manifest = "django.contrib.staticfiles.storage.ManifestStaticFilesStorage"
        settings = {
            "DATABASES": {"default": database},
            "INSTALLED_APPS": [*(f"django.contrib.{app}" for app in APPS), "chat_state"],
            "ROOT_URLCONF": "tests.browser.site",
            "STATIC_ROOT": str(self.static),
            "STORAGES": {"staticfiles": {"BACKEND": manifest}},
            "TAPE": str(self.tape.path),
            "DATA_UPLOAD_MAX_MEMORY_SIZE": 10_000_000,
        }
        return os.environ | {"TEST_SETTINGS": json.dumps(settings | more)}

    def _start(self, kind):
        if kind == "asgi":
            return sites.uvicorn(self._children, "tests.browser.site:asgi", self._env(**ASGI))
        threads = {"wsgi": "16", "one thread": "1"}[kind]
        app, env = "tests.browser.site:wsgi", self._env(**WSGI)
        return sites.gunicorn(self._children, app, env, "-k", "gthread", "--threads", threads)


class Computer:
    """A browser profile that several people use."""

    def __init__(self, context, site, kind):
        self.context, self.site, self.url = context, site, site.url(kind)
        self.ann, self.bob = f"ann-{uuid4().hex}", f"bob-{uuid4().hex}"

    def open(self, path):
        page = self.context.new_page()
        page.goto(self.url + path)
        return page

    def sign_in(self, name):
        """In a tab of its own. Without a name, it only signs out."""
        if name:
            self.open(f"sign-in/{name}").close()
        else:
            self.open("sign-out").close()

    def handled(self, name):
        return [rest for actor, *rest in self.site.tape.read("handled") if actor == name]


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with Children(folder) as children:
        yield Site(folder, children)
    shutil.rmtree(folder / "static")


@pytest.fixture(scope="package")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def isolation():
    """This process uses no database, and Django would refuse to while Playwright's loop runs."""


@pytest.fixture
def server():
    return "wsgi"


@pytest.fixture
def computer(browser, site, server):
    """Ann is signed in."""
    with new_context(browser) as context:
        computer = Computer(context, site, server)
        computer.sign_in(computer.ann)
        yield computer

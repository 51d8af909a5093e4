import io
import json
import os
import subprocess
import sys
import tarfile
from functools import cache
from uuid import uuid4

import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connections

from chat_state import stores
from tests.support import backends
from tests.support.processes import ROOT


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    @cache
    def checkout(commit):
        command = ["git", "archive", commit, "chat_state", "tests/support/eleven.py"]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
        if archive.returncode:
            pytest.skip(f"needs a clone that has the commit {commit}")
        folder = tmp_path_factory.mktemp(commit)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        return folder

    return checkout


@pytest.fixture
def empty_database(backend, tmp_path):
    """The alias of one that has no tables yet."""
    alias = backends.alias_of(backend) if backend in backends.DATABASES else "default"
    server, name = connections[alias], f"test_old_{uuid4().hex}"
    if server.vendor != "sqlite":
        server.cursor().execute(f"CREATE DATABASE {name}")
    own = {"NAME": str(tmp_path / name) if server.vendor == "sqlite" else name}
    connections.settings[name] = server.settings_dict | own
    yield name
    connections[name].close()
    del connections[name], connections.settings[name]
    if server.vendor != "sqlite":
        server.cursor().execute(f"DROP DATABASE {name}")


@pytest.fixture
def start_release(backend, store, checkout, empty_database):
    """Starts a script on a released commit, with the test's store as its default."""
    setting = backends.store_setting("redis" if backend == "redis" else "sqlite", store.key_prefix)
    if backend == "eleven":
        options = {"path": str(store.path), "key_prefix": store.key_prefix}
        setting = {"BACKEND": "eleven.FileStore", "OPTIONS": options}
    theirs = {
        "INSTALLED_APPS": ["chat_state"],
        "DATABASES": {"default": connections.settings[empty_database]},
        "CACHES": settings.CACHES,
        "CHAT_STATE": {"default": setting},
    }
    started = []

    def start(commit, module, *arguments):
        folder = checkout(commit)
        keys = {name: getattr(settings, name, []) for name in ["CHAT_STATE_ENCRYPTION_KEYS"]}
        started.append(
            subprocess.Popen(
                [sys.executable, module.__file__, json.dumps(theirs | keys), *arguments],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{folder}/tests/support"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def upgrade(backend, store, empty_database):
    """Migrates the release's database, and gives its store as today's code has it."""

    def upgrade():
        if backend not in backends.DATABASES:
            return store
        call_command("migrate", "chat_state", database=empty_database, verbosity=0)
        return stores.DatabaseStore(using=empty_database, key_prefix=store.key_prefix)

    return upgrade


@pytest.fixture
def eager():
    with pytest.importorskip("celery").Celery(task_always_eager=True) as app:
        app.conf.task_always_eager = True
        yield

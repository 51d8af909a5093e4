"""What a release stored opens whole on today's code."""

import io
import json
import os
import subprocess
import sys
import tarfile
from collections import Counter
from uuid import uuid4

import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connections

from chat_state.stores import DatabaseStore
from chat_state.testing.helpers import wait_until
from tests.support import backends
from tests.support.events import texts
from tests.support.processes import ROOT
from tests.upgrade import format_1
from tests.upgrade.format_1 import click, message

pytestmark = pytest.mark.backends(*backends.SHARED)
FORMAT_1 = "7260f39"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    command = ["git", "archive", FORMAT_1, "chat_state", "tests/support/eleven.py"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"needs a clone that has the commit {FORMAT_1}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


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
def upgraded(backend, store, release, empty_database):
    setting = backends.store_setting("redis" if backend == "redis" else "sqlite", store.key_prefix)
    if backend == "eleven":
        options = {"path": str(store.path), "key_prefix": store.key_prefix}
        setting = {"BACKEND": "eleven.FileStore", "OPTIONS": options}
    theirs = {
        "DATABASES": {"default": connections.settings[empty_database]},
        "CACHES": settings.CACHES,
    }
    subprocess.run(
        [
            sys.executable,
            format_1.__file__,
            json.dumps(theirs | {"CHAT_STATE": {"default": setting}}),
        ],
        cwd=release,
        env=os.environ | {"PYTHONPATH": f"{release}{os.pathsep}{release}/tests/support"},
        check=True,
    )
    if backend not in backends.DATABASES:
        return store
    call_command("migrate", "chat_state", database=empty_database, verbosity=0)
    return DatabaseStore(using=empty_database, key_prefix=store.key_prefix)


@pytest.mark.parametrize("found_by", ["resume", "the next event"])
def test_format_1_opens_and_its_turns_finish_with_nothing_repeated(backend, upgraded, found_by):
    store, bot = upgraded, format_1.make_bot(upgraded, lambda bot, subject: None)
    assert (store.get("value"), store.list_range("list")) == ({"odd": "\0\ud800"}, [1, 2])
    assert (store.is_subscribed("own"), store.dequeue("queue")) == (True, 1)
    assert not store.acquire_lock("lock", owner="new", ttl=1)
    assert store.release_lock("lock", owner="old")
    assert (bot.thread("pending").state(), bot.thread("pending").is_subscribed()) == (1, True)
    assert bot.dispatch(message("pending", "pending")) == "duplicate"
    if backend in backends.DATABASES:
        assert len(bot.thread("pending").transcript.last(9, everyone=True)) == 4
        assert "pending" in store.storage.threads.conversations(bot.scope)
        assert sorted(bot.conversations()) == ["busy", "decided", "failed", "pay fails", "pending"]

    def press(text):
        return bot.dispatch(click("second", text, store.list_range(f"tokens of {text}")[0]["no"]))

    assert (press("pending"), press("decided")) == ("handled", "already_decided")
    assert len(bot.export_user("web:U1")["turns"]) == 5
    failed = bot.failed()
    assert [(turn.conversation, "ZeroDivisionError" in turn.error) for turn in failed] == [
        ("pay fails", True),
        ("failed", True),
    ]
    assert all(bot.retry(turn.turn_id) for turn in failed)

    def is_done():
        bot.resume() if found_by == "resume" else bot.dispatch(message("waiting", "busy"))
        return bot.thread("busy").state() == 3

    wait_until(is_done)
    sent = ["pending", "decided", "pay fails", "failed", "running", "waiting", "follow-up"]
    paid = ["yes decided", "yes pay fails", "no pending"]
    assert Counter(store.list_range("effects")) == Counter(sent + paid)
    for conversation, own in [*((text, [text]) for text in sent[:4]), ("busy", sent[4:])]:
        entries = bot.transcripts.list("web:U1", conversation=conversation)
        lines = [f"{kind}{text}" for text in own for kind in ("", "note: ", "re: ", "done: ")]
        assert (texts(entries), bot.thread(conversation).state()) == (lines, len(own))
    for text in ("failed", "running"):
        before, after = store.list_range(f"tokens of {text}")
        assert before == after
    export = bot.export_user("web:U1")
    assert (export["turns"], len(export["actions"]), bot.resume()) == ([], len(sent), 0)
    assert list(store.storage.turns.busy(bot.scope)) == store.storage.turns.due([bot.scope]) == []
    assert bot.erase_user("web:U1") == {"transcripts": 28, "turns": 0, "actions": 7}

"""What 0.1.0 stored opens whole on today's code."""

import subprocess
import sys
from collections import Counter
from contextlib import suppress

import pytest

from chat_state.exceptions import StoreUnavailable
from chat_state.testing.helpers import wait_until
from tests.support import backends, sites
from tests.support.events import texts
from tests.upgrade import format_1, format_2
from tests.upgrade.format_1 import click, message

pytestmark = pytest.mark.backends(*backends.SHARED)


@pytest.fixture
def filled(start_release):
    assert start_release(format_1.COMMIT, format_1).wait() == 0


def make_bot(store):
    return format_1.make_bot(store, lambda bot, subject: None)


@pytest.mark.usefixtures("filled")
@pytest.mark.quick_for([False], ["redis"], ["eleven"])
@pytest.mark.parametrize("via_format_2", [False, True])
def test_it_opens_and_its_turns_finish_with_nothing_repeated(
    start_release, upgrade, via_format_2, caplog
):
    if via_format_2:
        assert start_release(format_2.COMMIT, format_1, "as format 2").wait() == 0
    bot = make_bot(store := upgrade())
    assert (store.get("value"), store.list_range("list")) == ({"odd": "\0\ud800"}, [1, 2])
    assert (store.is_subscribed("own"), store.dequeue("queue")) == (True, 1)
    assert not store.acquire_lock("lock", owner="new", ttl=1)
    assert store.release_lock("lock", owner="old")
    assert (bot.thread("pending").state(), bot.thread("pending").is_subscribed()) == (1, True)
    assert bot.dispatch(message("pending", "pending")) == "duplicate"
    said = ["pending", "note: pending", "re: pending", "done: pending", *["newer"] * via_format_2]
    assert texts(bot.thread("pending").transcript.last(9, everyone=True)) == said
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
        bot.resume() if via_format_2 else bot.dispatch(message("waiting", "busy"))
        return bot.thread("busy").state() == 3

    wait_until(is_done)
    sent = ["pending", "decided", "pay fails", "failed", "running", "waiting", "follow-up"]
    paid = ["yes decided", "yes pay fails", "no pending"]
    assert Counter(store.list_range("effects")) == Counter(sent + paid)
    for conversation, own in [*((text, [text]) for text in sent[:4]), ("busy", sent[4:])]:
        entries = bot.transcripts.list("web:U1", conversation=conversation)
        lines = [f"{kind}{text}" for text in own for kind in ("", "note: ", "re: ", "done: ")]
        assert (texts(entries), bot.thread(conversation).state()) == (lines, len(own))
    assert {chat.title for chat in bot.chats("web:U1")} == {*sent[:5]}
    for text in ("failed", "running"):
        before, after = store.list_range(f"tokens of {text}")
        assert before == after
    export = bot.export_user("web:U1")
    assert (export["turns"], len(export["actions"]), bot.resume()) == ([], len(sent), 0)
    assert list(store.storage.turns.busy(bot.scope)) == store.storage.turns.due([bot.scope]) == []
    assert bot.erase_user("web:U1") == {"transcripts": 28, "turns": 0, "actions": 7}
    assert "damaged" not in caplog.text


@pytest.mark.usefixtures("filled")
@pytest.mark.backends("redis", "eleven")
def test_a_conversion_that_takes_long_names_the_command_and_goes_on_where_it_was(
    store, monkeypatch
):
    monkeypatch.setattr("chat_state.stores.upgrade.conversion.PATIENCE", -1)
    monkeypatch.setattr("chat_state.stores.defaults.old_formats._BATCH", 2)
    monkeypatch.setattr("chat_state.stores.redis.old_formats.BATCH", 2)
    bot = make_bot(store)
    with pytest.raises(StoreUnavailable, match=r"Run `python manage\.py migrate`"):
        bot.erase_conversation("decided")

    def erased():
        with suppress(StoreUnavailable):
            return bot.erase_conversation("decided")

    counts = wait_until(erased)
    assert (counts["transcripts"], counts["actions"], counts["states"]) == (4, 1, 1)
    assert "'decided'" not in str(bot.export_user("web:U1"))


@pytest.mark.usefixtures("filled")
@pytest.mark.backends("redis")
def test_migrate_converts_it(backend, store, tape, monkeypatch):
    env = sites.project(backend, store, tape, {"bot": ("inline", {})})
    subprocess.run([sys.executable, "-m", "django", "migrate"], env=env, check=True)
    monkeypatch.setattr("chat_state.stores.upgrade.conversion.PATIENCE", -1)
    assert make_bot(store).erase_conversation("decided")["transcripts"] == 4

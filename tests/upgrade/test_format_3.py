"""What 0.3.0 hid in other records has its own after the upgrade, and all of it still works."""

import tracemalloc
from contextlib import suppress
from itertools import count

import pytest
from django.core.management import call_command
from django.db import connections

from chat_state.exceptions import MissingKey, StoreUnavailable
from chat_state.models import OutboxItem, TranscriptEntry
from chat_state.runtime import registry
from chat_state.runtime.upkeep.conversion import convert_all
from chat_state.runtime.upkeep.rotation import rotate
from chat_state.runtime.upkeep.sweeps import sweep
from chat_state.runtime.upkeep.users import UserData
from chat_state.stores import DatabaseStore
from chat_state.stores.kinds import STATE
from chat_state.testing.helpers import outlast, wait_until
from chat_state.testing.time_travel import _skip_to_next_turn
from tests.reruns.flaky import Flaky
from tests.support import backends, dumps
from tests.support.events import click, texts
from tests.support.processes import die
from tests.upgrade import format_3
from tests.upgrade.format_3 import message, page

pytestmark = [pytest.mark.backends(*backends.SHARED), pytest.mark.usefixtures("eager")]


@pytest.mark.quick_for(
    ["sqlite", "no key"], ["postgres", "lost key"], ["mariadb", "key"], ["redis", "lost key"]
)
@pytest.mark.parametrize("keys", ["no key", "key", "lost key"])
def test_it_all_opens(backend, start_release, upgrade, use_keys, new_key, keys, caplog):
    use_keys(*(own := [new_key()] * (keys != "no key")))
    assert start_release(format_3.COMMIT, format_3).wait() == 0
    bot = format_3.make_bot(store := upgrade(), is_old=False)
    if keys == "lost key":
        use_keys(new_key())
        store.storage.conversion.complete_all([bot.scope])
        with pytest.raises(MissingKey):
            bot.thread("direct").state()
        use_keys(*own)
    store.storage.conversion.complete_all([bot.scope])
    states = (id_ for ids in store.storage.backend.ids(STATE) for id_ in ids)
    assert [*states] == [bot.scope.conversation("direct").id]
    assert (store.get("value"), store.list_range("list"), store.dequeue("queue")) == (1, [2], 3)
    assert bot.dispatch(message("secret", "group")) == "duplicate"
    [dead] = store.storage.turns.unfinished(bot.scope.conversation(page(bot)))
    assert "Half" in str(store.storage.turns.chunks(dead.id))
    if own:
        use_keys(new := new_key(), *own)
        assert rotate(store).unreadable == 0
        use_keys(new, *own * (backend == "eleven"))  # There, nothing had listed the values.

    chats = bot.chats()
    assert [(c.conversation, c.title) for c in bot.chats("web:W")] == [(page(bot), "again")]
    assert {c.conversation for c in bot.chats("web:U1")} == {"direct", "group"}
    for chat in chats:
        entries = bot.thread(chat.conversation).transcript.last(100, everyone=True)
        assert (chat.created_at, chat.updated_at) == (entries[0].created_at, entries[-1].created_at)
    assert bot.edit_message(page(bot), "first", "edited")
    assert texts(bot.transcripts.list("web:W"))[0] == "edited"
    assert [each["state"] for each in bot.export_user("web:U1")["conversations"]] == ["of U1"]
    assert bot.erase_user("web:U1") == {"transcripts": 2, "turns": 0, "actions": 1}
    assert texts(bot.transcripts.list("web:U2")) == ["summarise"]
    clicks = [click(store.get("token"), conversation="group", actor=each) for each in ("U1", "U2")]
    assert [*map(bot.dispatch, clicks)] == ["forbidden", "queued"]
    assert (bot.thread("direct").state(), "direct" in bot.conversations()) == (None, False)

    def answered(seconds):
        _skip_to_next_turn(bot.setup, seconds), bot.resume()
        return store.list_range("answered")

    wait_until(lambda: page(bot) in answered(0))
    wait_until(lambda: len(answered(700)) == 21)
    answered(9000)
    had_outbox = backend in backends.DATABASES
    assert sorted(store.list_range("rang")) == ["backed up", *["from the outbox"] * had_outbox]
    assert (store.list_range("told"), bot.failed()) == (["kept"] * had_outbox, [])
    assert "damaged" not in caplog.text

    for key in [*bot.conversations()]:
        bot.erase_conversation(key)
    left = dumps.everything(backend, store)
    assert [word for word in ("group", "direct") if f"{word}'" in left or f'{word}"' in left] == []


@pytest.mark.quick_for([1500, "postgres"], [1500, "redis"])
@pytest.mark.parametrize("size", [1500, 100_000])
@pytest.mark.timeout(1800)
def test_a_conversion_outlives_a_kill_in_constant_memory(
    backend, start_release, upgrade, children, monkeypatch, size
):
    if backend == "eleven":
        size //= 20  # A file store takes a millisecond for each of its calls.
    assert start_release(format_3.COMMIT, format_3, str(size)).wait() == 0
    bot = format_3.make_bot(store := upgrade(), is_old=False)
    monkeypatch.setattr("chat_state.runtime.upkeep.conversion.in_test_run", lambda: False)

    def convert(dies_at=None):
        writes, write = count(1), store.storage.backend.write
        store.storage.backend.write = lambda *a: die() if next(writes) == dies_at else write(*a)
        tracemalloc.start()
        convert_all()
        return tracemalloc.get_traced_memory()[1]

    assert children.fork(lambda: convert(dies_at=700 if backend == "redis" else 1)).was_killed()
    assert children.fork(convert).result() < 8 * 2**20
    monkeypatch.setattr("chat_state.stores.upgrade.conversion.PATIENCE", -1)
    assert texts(bot.transcripts.list("u1")) == [*map(str, range(1, size, 6))]
    everyones = bot.thread("c0").transcript.last(size, everyone=True)
    assert texts(everyones) == [*map(str, range(0, size, 5))]


@pytest.mark.backends("mariadb")
def test_a_migration_goes_on_wherever_it_was_stopped(start_release, upgrade, empty_database):
    """MariaDB commits each change of a table by itself. Each run here gets one change further."""
    assert start_release(format_3.COMMIT, format_3, "30").wait() == 0
    made = set()

    def stop_after_a_new_change(execute, statement, *rest):
        result = execute(statement, *rest)
        if statement.startswith(("ALTER", "CREATE", "DROP")) and statement not in made:
            made.add(statement)
            raise Flaky
        return result

    store = None
    with connections[empty_database].execute_wrapper(stop_after_a_new_change):
        while store is None:
            with suppress(Flaky):
                store = upgrade()
    entries = format_3.make_bot(store, is_old=False).transcripts.list("u1")
    assert len(made) > 20 and texts(entries) == [*map(str, range(1, 30, 6))]
    ids = TranscriptEntry.objects.using(empty_database).values_list("entry_id", flat=True)
    assert len({*ids} - {""}) == 30


@pytest.mark.backends("sqlite", "redis")
def test_a_channel_that_migrate_has_not_seen_is_converted_bit_by_bit(
    start_release, upgrade, monkeypatch
):
    assert start_release(format_3.COMMIT, format_3, "900").wait() == 0
    bot, refusals = format_3.make_bot(upgrade(), is_old=False), 0
    monkeypatch.setattr("chat_state.stores.upgrade.conversion.PATIENCE", -1)
    while refusals < 100:
        with suppress(StoreUnavailable):
            assert len(bot.transcripts.list("u1")) == 150
            break
        refusals += 1
    assert 3 < refusals < 100


@pytest.mark.backends("sqlite")
def test_a_removed_channel_is_converted_and_erased(start_release, upgrade, monkeypatch):
    assert start_release(format_3.COMMIT, format_3, "900").wait() == 0
    name = format_3.make_bot(store := upgrade(), is_old=False).name
    monkeypatch.setattr("chat_state.stores.upgrade.conversion.PATIENCE", -1)
    assert UserData.in_removed_channel(store, name, "u1").erase()["transcripts"] == 150


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("is_encrypted", [False, True])
def test_old_outbox_items_learn_whose_they_are(
    start_release, upgrade, use_keys, new_key, is_encrypted
):
    use_keys(*[new_key()] * is_encrypted)
    assert start_release(format_3.COMMIT, format_3).wait() == 0
    refs = OutboxItem.objects.using(upgrade().using).values_list("conversation_ref", flat=True)
    assert len(refs) > 1 and all(refs)


@pytest.mark.backends("postgres")
def test_migrating_only_a_part_converts_nothing(empty_database, monkeypatch, caplog):
    format_3.make_bot(DatabaseStore(using=empty_database), is_old=False)
    monkeypatch.setattr("chat_state.runtime.upkeep.conversion.in_test_run", lambda: False)
    call_command("migrate", "chat_state", "0005", database=empty_database, verbosity=0)
    assert "converted" not in caplog.text


@pytest.mark.backends("eleven")
def test_a_removed_channel_is_rotated_if_it_is_named(start_release, upgrade, use_keys, new_key):
    use_keys(old := new_key())
    assert start_release(format_3.COMMIT, format_3).wait() == 0
    name = format_3.make_bot(store := upgrade(), is_old=False).name
    registry.channels.clear()
    use_keys(new := new_key(), old)
    assert rotate(store, [name]).unreadable == 0
    use_keys(new)
    assert UserData.in_removed_channel(store, name, "web:W").export()["turns"]


@pytest.mark.backends("memory")
def test_the_start_of_state_retention_is_kept(make_channel, store, monkeypatch):
    bot = make_channel(state_retention=0.05)
    bot.thread("c").set_state(1), outlast(store, 0.05)
    store.set(f"chat_state:state_retention:{bot.scope.id}", store.now() - 60)
    monkeypatch.setattr("chat_state.runtime.upkeep.conversion.in_test_run", lambda: False)
    convert_all()
    assert sweep(store, "cleanup_expired")["conversations"] == 1


@pytest.mark.quick_for(["sqlite"], ["redis"])
def test_a_failed_turn_that_was_queued_again_is_known_as_such(start_release, upgrade):
    assert start_release(format_3.COMMIT, format_3, "requeue").wait() == 0
    bot = format_3.plain_bot(store := upgrade())
    store.storage.conversion.complete_all([bot.scope])
    turns = bot.setup.turns.unfinished(bot.scope.conversation("c"))
    assert [(t.status, t.is_requeued) for t in turns] == [("running", False), ("waiting", True)]

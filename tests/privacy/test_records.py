"""No record is missed by an erasure or a rotation, and one that is unreadable stops neither."""

from unittest.mock import patch

import pytest
from django.core.management import CommandError, call_command
from django.db import connections, transaction

from chat_state import Notice, TranscriptsConfig, models
from chat_state.exceptions import MissingKey, StoreUnavailable
from chat_state.runtime import registry
from chat_state.runtime.upkeep.rotation import rotate
from chat_state.runtime.upkeep.sweeps import sweep
from chat_state.runtime.upkeep.users import UserData
from chat_state.stores.backend import Get, Patch
from chat_state.stores.codec import from_stored
from chat_state.stores.kinds import STATE
from chat_state.stores.records import EntryQuery
from chat_state.testing.helpers import outlast
from tests.support.backends import SHARED
from tests.support.events import click, mention, texts


@pytest.fixture
def bot(make_channel):
    channel = make_channel(transcripts=TranscriptsConfig())
    channel.on_message(lambda thread, message: None)
    channel.on_action("pay")(lambda thread, action: None)
    channel.on_notice("done")(lambda thread, notice: None)
    return channel


def test_content_under_a_lost_key_stops_no_erasure_or_rotation(bot, use_keys, new_key):
    use_keys(lost := new_key())
    token = bot.thread("c", user_id="web:U2").callback("pay", "theirs", allowed=["U1", "U2"])
    use_keys(old := new_key())
    bot.dispatch(mention()), bot.thread("c").set_state("kept")
    assert bot.erase_user("web:U1")["transcripts"] == 1
    use_keys(new := new_key(), old)
    with pytest.raises(CommandError, match="left as it is: 1 in"):
        call_command("encrypt_chat_state", verbosity=0)
    use_keys(new, lost)
    assert (bot.thread("c").state(), bot.dispatch(click(token, actor="U2"))) == ("kept", "handled")


def test_content_opens_only_in_its_own_record(bot, store, use_keys, new_key):
    use_keys(new_key())
    bot.thread("ann").set_state("Ann's"), bot.thread("bob").set_state("Bob's")
    ann, bob = (bot.scope.conversation(name).id for name in ("ann", "bob"))
    [(stored, *_)] = store.storage.backend.find(Get(STATE, [ann], ("value",)))
    store.storage.backend.apply(Patch(STATE, [bob], {"value": stored}))
    with pytest.raises(MissingKey, match="moved"):
        bot.thread("bob").state()
    assert bot.thread("ann").state() == "Ann's"


@pytest.mark.backends("sqlite")
def test_a_value_opens_only_under_its_own_key(store, use_keys, new_key):
    use_keys(new_key())
    store.set("ann", 1), store.set("bob", 2)
    rows = models.CacheEntry.objects.using(store.using).filter(prefix=store.key_prefix)
    rows.filter(key="bob").update(value=rows.get(key="ann").value)
    with pytest.raises(MissingKey, match="moved"):
        store.get("bob")


@pytest.mark.backends(*SHARED)
def test_a_stores_own_values_are_rotated_and_keep_their_ttl(bot, store, use_keys, new_key):
    use_keys(old := new_key())
    store.set("lasts", 1), store.set("brief", 2, 2), store.set_if_absent("once", 3)
    store.set_if_absent("lasts", "refused", 0.01), store.set("deleted", 4), store.delete("deleted")
    (
        store.list_append("list", 5),
        store.list_append("expiring", 6, ttl=600),
        store.enqueue("queue", 7),
    )
    use_keys(new := new_key(), old)
    call_command("encrypt_chat_state", verbosity=0)
    use_keys(new)
    outlast(store, 2)
    assert [store.get(key) for key in ("lasts", "brief", "once", "deleted")] == [1, None, 3, None]
    assert [*map(store.list_range, ("list", "expiring")), store.dequeue("queue")] == [[5], [6], 7]


def test_a_private_chat_that_has_expired_leaves_no_owner(make_channel, store, raw):
    bot = make_channel(transcripts=TranscriptsConfig(retention=0.05), dedup_ttl=0.05)
    bot.on_message(lambda thread, message: message.text == "keep" and thread.set_state(1))
    for number in range(20):
        bot.dispatch(mention(conversation=f"gone {store.key_prefix} {number}", is_private=True))
    bot.dispatch(mention("keep", conversation="kept", is_private=True))
    assert len([*bot.conversations()]) == 21
    outlast(store, 1.1)
    sweep(store, "cleanup_expired")
    assert [*bot.conversations()] == [*bot.conversations(user_id="web:U1")] == ["kept"]
    assert f"gone {store.key_prefix}" not in raw()


@pytest.mark.backends(*SHARED)
def test_a_removed_channels_outbox_is_erased(bot, store):
    using = store.storage.turns.using or "default"
    with transaction.atomic(using):
        for actor in ("U1", "U2"):
            bot.dispatch(Notice(id=actor, conversation="c", name="done", actor=actor))
            bot.thread("c", user_id=f"web:{actor}").schedule("ring", after=60, key=actor)
        connections[using].run_on_commit.clear()  # As if the process had died at the commit.
    registry.channels.clear()
    assert UserData.in_removed_channel(store, "bot", "web:U1").erase()["turns"] == 2
    left = models.OutboxItem.objects.using(using).filter(scope=bot.scope.id)
    assert ["web:U2" in item.value for item in left] == [True, True]


def count_rows_read(store, monkeypatch):
    read, counts = store.storage.backend.read, []

    def counting(*arguments, **options):
        rows = read(*arguments, **options)
        counts.append(1 + sum(map(len, rows.found)))
        return rows

    monkeypatch.setattr(store.storage.backend, "read", counting)
    return counts


def test_an_edit_and_an_erasure_read_the_same_whatever_else_is_stored(bot, store, monkeypatch):
    counts, costs = count_rows_read(store, monkeypatch), []
    for size in (2, 30):
        bot.dispatch(mention("old", id=f"{size}", conversation=f"c{size}"))
        for number in range(size):
            bot.dispatch(mention(f"{size} {number}", conversation=f"c{size}", actor="U2"))
            bot.thread(f"c{size}", user_id="web:U2").callback("pay", 1, allowed=["U3"])
        counts.clear()
        assert bot.edit_message(f"c{size}", f"{size}", "new")
        assert texts(bot.transcripts.list("web:U1")) == ["new"]
        assert bot.erase_user("web:U1")["transcripts"] == 1
        costs.append(sum(counts))
    assert costs[0] == costs[1]


def test_an_edit_that_came_before_its_message_in_a_group_is_erased(bot, store, raw):
    for actor in ("U1", "U2"):
        assert not bot.edit_message("c", actor, f"{store.key_prefix} by {actor}", actor=actor)
    bot.erase_user("web:U1")
    assert f"{store.key_prefix} by U1" not in raw()
    bot.dispatch(mention(id="U2", actor="U2"))
    assert texts(bot.transcripts.list("web:U2")) == [f"{store.key_prefix} by U2"]


def test_an_erasure_keeps_the_early_edit_of_another_user(bot):
    bot.thread("c", user_id="web:U1").schedule("ring", after=600)
    bot.edit_message("c", "m", "edited", actor="U2")
    bot.erase_user("web:U1")
    bot.dispatch(mention("sent", id="m", actor="U2"))
    assert texts(bot.transcripts.list("web:U2")) == ["edited"]


def test_an_expired_message_is_not_found_by_an_edit(make_channel, store):
    bot = make_channel(transcripts=TranscriptsConfig(retention=0.05))
    bot.on_message(lambda thread, message: None)
    bot.dispatch(mention(id="m"))
    outlast(store, 0.05)
    assert bot.edit_message("c", "m", "new") is False


@pytest.mark.parametrize("options", [{}, {"transcripts": TranscriptsConfig(), "dedup_ttl": 60}])
def test_a_sweep_keeps_the_owner_of_a_chat_that_has_not_expired(make_channel, store, options):
    bot = make_channel(**{"dedup_ttl": 0.01} | options)
    bot.on_message(lambda thread, message: None)
    bot.on_notice("done")(lambda thread, notice: thread.set_state("theirs"))
    bot.dispatch(mention("", id="m", is_private=True))
    outlast(store, 1.1)
    sweep(store, "cleanup_expired")
    bot.dispatch(Notice(id="n", conversation="c", name="done", actor="U1"))
    bot.erase_user("web:U1")
    assert bot.thread("c").state() is None


def test_a_users_own_turns_under_a_lost_key_are_erased(make_channel, use_keys, new_key):
    use_keys(new_key())
    bot = make_channel(transcripts=TranscriptsConfig(), identify_user=lambda event: event.actor)
    bot.on_message(lambda thread, message: 1 / 0)
    bot.on_action("pay")(lambda thread, action: 1 / 0)
    token = bot.thread("c", user_id="U2").callback("pay", 1, allowed=["U1"])
    for event in (mention(), click(token)):
        with pytest.raises(ZeroDivisionError):
            bot.dispatch(event)
    use_keys(new_key())
    assert bot.erase_user("U1")["turns"] == 2
    assert (bot.transcripts.list("U1"), bot.failed()) == ([], [])


@pytest.mark.backends(*SHARED)
@pytest.mark.parametrize(
    ("erase", "whose"), [("erase_user", "web:U1"), ("erase_conversation", "c")]
)
def test_an_outbox_item_under_a_lost_key_is_erased(bot, store, use_keys, new_key, erase, whose):
    using = store.storage.turns.using or "default"
    use_keys(lost := new_key())
    with transaction.atomic(using):
        bot.thread("c", user_id="web:U1").schedule("ring", after=600)
        bot.dispatch(Notice(id="n", conversation="c", name="done", actor="U1"))
        connections[using].run_on_commit.clear()  # As if the process had died at the commit.
    use_keys(new := new_key())
    getattr(bot, erase)(whose)
    use_keys(new, lost)
    assert (bot.resume(), bot.export_user("web:U1")["turns"]) == (0, [])


@pytest.mark.backends("eleven")
@pytest.mark.parametrize("is_under_new_key", [False, True])
def test_a_set_that_failed_misleads_no_rotation(store, use_keys, new_key, is_under_new_key):
    use_keys(old := new_key())
    store.set("k", "lasts")
    new, run = new_key(), store.run
    use_keys(*[new] * is_under_new_key, old)

    def fail_to_set(sql, kind, key, text=None, ttl=None):
        if key == "k" and text:
            raise StoreUnavailable("It is away.")
        return run(sql, kind, key, text, ttl)

    with patch.object(store, "run", fail_to_set), pytest.raises(StoreUnavailable):
        store.set("k", "brief", 0.5)
    use_keys(new, old)
    assert rotate(store) == (1, 0)
    use_keys(new)
    outlast(store, 0.5)
    assert store.get("k") == "lasts"


@pytest.mark.backends("mariadb")
def test_content_of_nearly_the_largest_size_is_rotated(bot, store, use_keys, new_key):
    use_keys(old := new_key())
    bot.thread("c").set_state(large := "x" * 7_000_000), store.set("k", large)
    use_keys(new_key(), old)
    assert rotate(store) == (2, 0)
    bot.erase_conversation("c"), store.delete("k")


def test_an_old_text_that_only_looks_encrypted_opens():
    assert from_stored(text := '{"chat_state:encrypted":"x"}', "") == text


def test_a_summary_that_was_removed_is_not_written_back_with_other_data(bot):
    summary = {"agent_run": {"has_summary": True, "parts": ["secret"]}}
    bot.dispatch(mention("secret", id="m"))
    bot.thread("c", user_id="web:U1").transcript.append("reply", data=summary)
    transcripts = bot.setup.storage.transcripts
    as_read = next(transcripts.find(EntryQuery(bot.scope, "web:U1")))
    bot.delete_message("c", "m")
    assert not transcripts.update(None, as_read, data=as_read.data)
    assert "secret" not in str(bot.export_user("web:U1"))


def test_a_lost_key_stops_no_sweep_of_idle_state(make_channel, store, use_keys, new_key):
    use_keys(new_key())
    make_channel(state_retention=0.05).thread("c").set_state(1)
    assert sweep(store, "cleanup_expired")["conversations"] == 0
    use_keys(new_key()), outlast(store, 0.05)
    assert sweep(store, "cleanup_expired")["conversations"] == 1

"""``channel.chats`` and ``thread.set_title``."""

import asyncio

import pytest
from django.core.exceptions import ImproperlyConfigured

from chat_state import Retry, TranscriptsConfig
from chat_state.exceptions import InvalidValue
from chat_state.runtime.upkeep.sweeps import sweep
from chat_state.stores.backend import Get, Patch
from chat_state.stores.kinds import CHAT
from chat_state.testing.helpers import outlast
from tests.support.events import mention


@pytest.fixture
def make_bot(make_channel):
    def make(transcripts=None, **options):
        bot = make_channel(transcripts=transcripts or TranscriptsConfig(), **options)
        bot.on_message(lambda thread, message: thread.transcript.append(f"re {len(message.text)}"))
        return bot

    return make


def say(bot, conversation, text, actor="U1"):
    bot.dispatch(mention(text, conversation=conversation, actor=actor))
    outlast(bot.store, 0)  # SQLite's clock counts milliseconds.


def keys(chats):
    return [chat.conversation for chat in chats]


def titles(bot, **options):
    return [chat.title for chat in bot.chats(**options)]


def is_stored(bot, key):
    return bool(bot.store.storage.backend.find(Get(CHAT, [bot.scope.conversation(key).id])))


def test_the_latest_comes_first_with_its_first_user_and_tenant(make_bot, make_channel):
    bot = make_bot(identify_tenant=lambda event: f"of {event.actor}")
    say(bot, "a", "First"), say(bot, "b", "Second", "U2"), say(bot, "a", "Third", "U2")
    first, second = bot.chats()
    assert (first.conversation, first.title, first.user_id) == ("a", "First", "web:U1")
    assert (first.tenant, second.tenant) == ("of U1", "of U2")
    assert first.created_at < second.created_at <= second.updated_at < first.updated_at
    assert [keys(bot.chats(user)) for user in ("web:U1", "web:U2", "nobody")] == [["a"], ["b"], []]
    assert asyncio.run(bot.achats("web:U2")) == [second]
    assert make_channel("other", transcripts=TranscriptsConfig()).chats() == []


def test_a_chat_that_a_reply_began_gets_its_user_and_title_later(make_bot):
    bot = make_bot()
    bot.thread("a").transcript.append("Welcome")
    assert [(chat.title, chat.user_id) for chat in bot.chats()] == [("", None)]
    say(bot, "a", "Hello")
    assert [(chat.title, chat.user_id) for chat in bot.chats()] == [("Hello", "web:U1")]


@pytest.mark.parametrize("do_tie", [False, True])
def test_pages_miss_and_repeat_none(make_bot, store, do_tie):
    bot = make_bot()
    for key in "abcdefg":
        say(bot, key, key)
    ids = [bot.scope.conversation(key).id for key in "abcdefg" if do_tie]
    store.storage.backend.apply(Patch(CHAT, ids, {"updated_at": 1_700_000_000.1234567}))
    whole, paged = bot.chats(), bot.chats(limit=2)
    while page := bot.chats(limit=2, before=paged[-1]):
        paged += page
    assert paged == whole and sorted(keys(whole)) == [*"abcdefg"]
    for at, chat in enumerate(whole, 1):
        assert bot.chats(before=chat.updated_at) == ([] if do_tie else whole[at:])


@pytest.mark.parametrize(
    ("text", "title"),
    [
        ("  Where is\r\n\tmy order? ", "Where is my order?"),
        ("word " * 50, "word " * 15 + "word"),
        ("注" * 100, "注" * 80),
        ("x" * 79 + "👩\u200d🚀", "x" * 79),
        ("a\0b\ud800", "a\0b\ud800"),
    ],
    ids=["spaces", "words", "no spaces", "an emoji", "no database's text"],
)
def test_the_title_is_the_start_of_the_first_message(make_bot, text, title):
    bot = make_bot()
    bot.dispatch(mention(text, id="1"))
    assert titles(bot) == [title]


def test_the_title_follows_an_edit_and_a_deletion_until_it_is_set(make_bot, raw):
    bot = make_bot()
    say(bot, "c", "my password is hunter2"), say(bot, "c", "Second")
    bot.edit_message("c", "my password is hunter2", "Edited")
    assert titles(bot) == ["Edited"]
    bot.delete_message("c", "my password is hunter2")
    assert titles(bot) == ["Second"]
    before = bot.chats()[0].updated_at
    bot.thread("c").set_title(" My\ntitle ")
    assert bot.chats()[0].updated_at == before
    say(bot, "c", "Third")
    assert titles(bot) == ["My title"]
    asyncio.run(bot.thread("c").aset_title(""))
    assert titles(bot) == ["Second"]


def test_a_rerun_does_not_undo_a_rename(make_channel):
    bot = make_channel(transcripts=TranscriptsConfig(), retry=Retry(delay=0))

    @bot.on_message
    def answer(thread, message):
        thread.set_title("By the model")
        if thread.attempt == 1:
            assert titles(bot) == ["By the model"]
            bot.thread("c").set_title("By the user")
            raise ValueError

    bot.dispatch(mention())
    assert (titles(bot), bot.failed()) == (["By the user"], [])


def test_a_search_ignores_case_and_works_under_encryption(make_bot, raw, use_keys, new_key):
    use_keys(new_key())
    bot = make_bot()
    say(bot, "a", "Привет"), say(bot, "a", "Die Straße, 100%"), say(bot, "b", "A\u0308rger")
    say(bot, "c", "привет", "U2"), bot.thread("b").set_title("Refund №7")
    bot.thread("b", user_id="web:U1").transcript.append("hidden", "tool")
    assert "Refund №7" not in raw()
    searches = {"ПРИВЕТ": "a", "strasse привет": "a", "ärger": "b", "REFUND": "b", "%": "a"}
    searches |= {" ": "ba", "re": "ba", "привет ärger": "", "hidden": "", "_": ""}
    for search, found in searches.items():
        assert keys(bot.chats("web:U1", search=search)) == [*found], search
    assert keys(bot.chats(search="привет")) == ["c", "a"]
    assert keys(bot.chats(search="привет", limit=1, before=bot.chats()[0])) == ["c"]


def test_an_erased_user_leaves_only_the_chats_that_others_are_in(make_bot):
    bot = make_bot(identify_tenant=lambda event: event.actor)
    say(bot, "own", "Mine"), say(bot, "group", "Mine too"), say(bot, "group", "Theirs", "U2")
    bot.thread("group").set_title("About U1")
    exported = bot.export_user("web:U1")["chats"]
    assert [(c["conversation"], c["title"]) for c in exported] == [
        ("own", None),
        ("group", "About U1"),
    ]
    bot.erase_user("web:U1")
    [left] = bot.chats()
    assert (left.title, left.user_id, left.tenant) == ("Theirs", None, None)
    assert not is_stored(bot, "own")
    bot.erase_conversation("group")
    assert not is_stored(bot, "group")


def test_a_title_goes_with_any_user_whom_it_may_quote(make_bot):
    bot = make_bot()
    say(bot, "group", "First"), say(bot, "group", "Second", "U2")
    bot.thread("group").set_title("About U2")
    bot.erase_user("web:U2")
    assert titles(bot) == ["First"]


@pytest.mark.parametrize("limit", [{"retention": 1}, {"max_per_user": 2}])
def test_a_chat_goes_with_its_last_entry(make_bot, store, limit):
    bot = make_bot(TranscriptsConfig(**limit))
    say(bot, "old", "Old")
    outlast(store, limit.get("retention", 0))
    say(bot, "new", "New")
    assert "old" not in keys(bot.chats()) and is_stored(bot, "old")
    sweep(store, "cleanup_expired", dry_run=True)
    assert is_stored(bot, "old")
    sweep(store, "cleanup_expired")
    assert not is_stored(bot, "old")


def test_an_entry_that_comes_during_a_sweep_keeps_its_chat(make_bot, store, monkeypatch):
    bot, backend = make_bot(), store.storage.backend
    bot.thread("c").set_title("Set first")
    outlast(bot.store, 0)

    def then_say(*arguments):
        found = first_of_each(*arguments)
        say(bot, "c", "Late")
        return found

    first_of_each = backend.first_of_each
    with monkeypatch.context() as patch:
        patch.setattr(backend, "first_of_each", then_say)
        list(store.storage.chats.sweep())
    assert titles(bot) == ["Set first"]


@pytest.mark.backends("memory")
def test_bad_input_is_named(make_bot, make_channel):
    bot = make_bot()
    for options, cause in [
        ({"limit": 0}, "limit"),
        ({"before": "yesterday"}, "before"),
        ({"search": "x" * 201}, "200"),
        ({"user_id": ""}, "user_id"),
    ]:
        with pytest.raises(InvalidValue, match=cause):
            bot.chats(**options)
    with pytest.raises(InvalidValue, match="500"):
        bot.thread("c").set_title("x" * 501)
    with pytest.raises(ImproperlyConfigured, match="keeps no transcripts"):
        make_channel().chats()

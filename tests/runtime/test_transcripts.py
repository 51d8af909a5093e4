import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, transaction

from chat_state import TranscriptsConfig, models
from chat_state.exceptions import InvalidValue
from chat_state.process.threads import helper_pool
from chat_state.runtime.upkeep.sweeps import sweep
from chat_state.testing.helpers import outlast, wait_until
from tests.support.backends import DATABASES, SHARED
from tests.support.events import mention, texts


@pytest.fixture
def make_bot(make_channel):
    def make(name="bot", identify_user="platform", **options):
        config = TranscriptsConfig(**options)
        channel = make_channel(name, identify_user=identify_user, transcripts=config)

        @channel.on_message
        def answer(thread, message):
            last = thread.transcript.last
            thread.set_state([texts(last(20)), texts(last(20, across_conversations=True))])
            thread.transcript.append(f"re: {message.text}")

        return channel

    return make


def add(channel, *lines, user="u", **fields):
    for text in lines:
        defaults = {"role": "user", "conversation": "c", "platform": "web"}
        channel.transcripts.append(user, text, **defaults | fields)


def test_one_person_on_two_platforms_has_one_history(make_bot):
    bot = make_bot(identify_user=lambda event: "ann")
    bot.dispatch(mention("a", platform="slack", conversation="s"))
    bot.dispatch(mention("b", platform="telegram", conversation="t", actor="42"))
    entries = asyncio.run(bot.transcripts.alist("ann"))
    assert [(e.role, e.text, e.platform, e.conversation, e.user_id) for e in entries] == [
        ("user", "a", "slack", "s", "ann"),
        ("assistant", "re: a", "slack", "s", "ann"),
        ("user", "b", "telegram", "t", "ann"),
        ("assistant", "re: b", "telegram", "t", "ann"),
    ]
    assert abs(entries[0].created_at - datetime.now(UTC)) < timedelta(minutes=10)


def test_a_direct_message_stays_out_of_other_conversations(make_bot):
    bot = make_bot()
    make_bot("other").dispatch(mention("to another bot", conversation="public"))
    bot.dispatch(mention("secret", conversation="dm"))
    bot.dispatch(mention("someone else", conversation="public", actor="U2"))
    bot.dispatch(mention("hello", conversation="public"))
    assert bot.thread("public").state() == [["hello"], ["secret", "re: secret", "hello"]]


def test_with_no_user_or_no_config_nothing_is_kept(make_bot, make_channel):
    bot = make_bot()
    bot.dispatch(mention(actor=None))
    assert bot.thread("c").state() == [[], []]
    plain = make_channel("plain")
    plain.on_message(lambda thread, message: thread.transcript.append("x"))
    plain.dispatch(mention())
    assert plain.transcripts.list("web:U1") == []
    with pytest.raises(ImproperlyConfigured, match="TranscriptsConfig"):
        add(plain, "x")


def test_any_text_comes_back(make_bot):
    bot, odd = make_bot(), "\0\ud800\ufdd0\ufdd00041"
    lines = [
        "",
        odd,
        "\U0001f468\u200d\U0001f467",
        "\u202b\u0645\u0631\u062d\u0628\u0627",
        "\xe9" * 2**20,
    ]
    add(bot, *lines, user=odd, conversation=odd)
    entries = bot.transcripts.list(odd, conversation=odd)
    assert (texts(entries), entries[0].conversation) == (lines, odd)
    with pytest.raises(InvalidValue, match="text"):
        add(bot, None)


def test_filters_apply_before_the_limit(make_bot, monkeypatch):
    monkeypatch.setattr("chat_state.stores.chat.transcripts.PAGE", 3)
    bot = make_bot()
    add(bot, "a", "b", "c", role="tool", platform="slack", conversation="x")
    add(bot, *"defghij")
    add(bot, "other", user="U")
    for filters, expected in [
        ({}, "abcdefghij"),
        ({"limit": 0}, ""),
        ({"limit": 7}, "defghij"),
        ({"limit": 2, "roles": ["tool"]}, "bc"),
        ({"platforms": "slack"}, "abc"),
        ({"platforms": []}, ""),
        ({"limit": 1, "conversation": "x"}, "c"),
    ]:
        assert "".join(texts(bot.transcripts.list("u", **filters))) == expected
    assert [bot.transcripts.delete("u") for _ in range(2)] == [10, 0]
    add(bot, "again")
    assert [texts(bot.transcripts.list(user)) for user in "uU"] == [["again"], ["other"]]


def test_the_cap_keeps_the_newest_and_can_be_lowered(make_bot):
    add(make_bot(max_per_user=4), *"abcdef")
    add(bot := make_bot(max_per_user=2), "g", conversation="other")
    assert texts(bot.transcripts.list("u")) == ["f", "g"]
    assert bot.transcripts.delete("u") == 2


@pytest.mark.backends(*SHARED)
def test_the_cap_is_exact_under_concurrent_appends(make_bot, children):
    bot = make_bot(max_per_user=3)

    def append(number, barrier):
        barrier.wait()
        return max(add(bot, str(number)) or len(bot.transcripts.list("u")) for _ in range(15))

    assert max(children.race(8, append)) == 3
    assert bot.transcripts.delete("u") == 3


@pytest.mark.backends("postgres")
def test_an_append_that_others_overtake_is_the_newest_and_keeps_the_cap(make_bot, store):
    add(bot := make_bot(max_per_user=2), "first")
    chat = models.Chat.objects.using(store.using).filter(prefix=store.key_prefix, key="c")

    def is_waiting():
        with connections[store.using].cursor() as cursor:
            cursor.execute("SELECT FROM pg_locks WHERE NOT granted")
            return cursor.rowcount

    with transaction.atomic(store.using):
        assert chat.select_for_update()
        slow = helper_pool.submit(lambda: add(bot, "slow"))
        wait_until(is_waiting)
        helper_pool.submit(lambda: add(bot, *"abc", conversation="other")).result()
    slow.result()
    assert texts(bot.transcripts.list("u")) == ["c", "slow"]


def test_each_entry_has_its_own_expiry_even_after_its_channel_is_gone(make_bot, store):
    add(make_bot(), "kept")
    add(make_bot(retention=0.05), "a", "b", "c")
    add(bot := make_bot(retention=600), "new")
    outlast(store)
    assert texts(bot.transcripts.list("u", limit=2)) == ["kept", "new"]
    assert store.cleanup_expired(dry_run=True)["transcripts"] == 3
    assert store.cleanup_expired(batch_size=2)["transcripts"] == 3
    assert bot.transcripts.delete("u") == 2


def test_a_shorter_retention_covers_what_is_stored(make_bot, store):
    add(make_bot(), "a", "b", "c")
    add(other := make_bot("other"), "theirs")
    add(bot := make_bot(retention=0.05), "d")
    outlast(store)
    assert bot.transcripts.list("u") == bot.export_user("u")["transcripts"] == []
    assert sweep(store, "sweep_transcripts", dry_run=True, batch_size=2) == {"transcripts": 4}
    assert sweep(store, "sweep_transcripts", batch_size=2) == {"transcripts": 4}
    assert (bot.transcripts.delete("u"), other.transcripts.delete("u")) == (0, 1)


@pytest.mark.backends(*DATABASES)
def test_an_entry_is_a_real_row_until_it_is_swept(make_bot, store):
    add(make_bot(retention=0.05), "a\0b")
    own = {"prefix": store.key_prefix}
    row = models.TranscriptEntry.objects.using(store.using).get(user_id="u", **own)
    assert row.text == "a\0b"
    assert (row.expires_at - row.created_at).total_seconds() == pytest.approx(0.05, abs=0.001)
    outlast(store)
    store.cleanup_expired()
    assert not models.TranscriptEntry.objects.using(store.using).filter(**own).exists()

import pytest
from django.db import transaction

from chat_state import Retry, TranscriptsConfig
from chat_state.admin.batches import Batch
from chat_state.admin.sources import Sources
from chat_state.runtime.effects import outbox
from chat_state.testing.helpers import wait_until
from tests.support.events import mention

pytestmark = pytest.mark.backends("postgres", "redis")
APP = "/admin/chat_state/"


@pytest.fixture
def bot(make_channel, empty):
    bot = make_channel(transcripts=TranscriptsConfig(), retry=Retry(attempts=1))
    bot.on_message(lambda thread, message: 1 / (message.text != "fail"))
    return bot


def page(client, path, **query):
    return client.get(APP + path, query, follow=True).content.decode()


def test_text_is_shown_as_it_was_written(bot, staff):
    bot.dispatch(mention("docs_getting_started_with_refunds.pdf"))
    assert "docs_getting_started_with_refunds.pdf" in page(staff(), "transcriptentry/")


def test_encrypted_text_is_shown_and_searched(bot, staff, settings):
    fernet = pytest.importorskip("cryptography.fernet")
    settings.CHAT_STATE_ENCRYPTION_KEYS = [fernet.Fernet.generate_key()]
    bot.dispatch(mention("my parcel"))
    assert "my parcel" in page(staff(), "transcriptentry/", q="web:U1")
    assert "my parcel" in page(staff(), "transcriptentry/", q="PARCEL")
    assert "my parcel" not in page(staff(), "transcriptentry/", q="encrypted")


def test_an_id_on_two_platforms_is_neither_exported_nor_erased(bot, staff):
    for platform in ("slack", "telegram"):
        bot.dispatch(mention(actor="777", platform=platform))
    for operation in ("export", "erase"):
        done = staff().post(f"{APP}transcriptentry/{operation}/?user=777", follow=True)
        assert b"on several platforms" in done.content and b"Erased" not in done.content
    nobody = staff().post(f"{APP}transcriptentry/erase/?user=888", follow=True).content
    assert b"No entry, turn or action" in nobody and b"Erased" not in nobody


def test_searches_find_a_phrase_a_timers_key_and_a_bare_user(bot, staff):
    bot.dispatch(mention("red parcel")), bot.dispatch(mention("parcel, red"))
    for key in "ab":
        bot.thread("only-timers").schedule("ring", after=60, key=key)
    found = page(staff(), "transcriptentry/", q='"red parcel"')
    assert "<bdi>red parcel" in found and "parcel, red" not in found
    assert "parcel, red" in page(staff(), "transcriptentry/", user="U1")
    assert all(f"ring ({key})" in page(staff(), "turn/", q="only-timers") for key in "ab")


def test_no_link_leads_to_a_page_that_is_forbidden(bot, staff):
    bot.dispatch(mention())
    assert f"{APP}conversation/" not in page(staff("view_transcriptentry"), "transcriptentry/")


def test_an_erased_conversation_leaves_the_list(bot, staff):
    bot.dispatch(mention(conversation="their-key"))
    assert "their-key" in page(staff(), "conversation/")
    bot.erase_conversation("their-key")
    assert "their-key" not in page(staff(), "conversation/")


@pytest.mark.backends("postgres")
def test_an_erasure_takes_the_timer_that_a_dead_process_has_committed(bot, staff, monkeypatch):
    bot.dispatch(mention())
    with monkeypatch.context() as patch, transaction.atomic(bot.store.using):
        patch.setattr(outbox, "defer_to_commit", lambda work: True)
        bot.thread("c").schedule("ring", "their words", after=60)
    done = staff().post(f"{APP}conversation/erase/?ref={bot.scope.conversation('c').id}")
    bot.resume()
    assert (done.status_code, list(bot.conversations())) == (302, [])


def test_a_retry_that_is_discarded_later_did_not_finish(bot, staff):
    with pytest.raises(ZeroDivisionError):
        bot.dispatch(mention("fail"))
    sources = Sources()
    turns = [(next(iter(sources)), bot.failed()[0].turn_id)]
    retry = Batch.start("retry", turns)
    wait_until(lambda: retry.progress(sources) == {"failed again": 1})
    Batch.start("discard", turns)
    assert retry.progress(sources) == {"discarded": 1} and retry.key in page(staff(), "turn/")

import re
from contextlib import suppress

import pytest
from django.contrib.admin.models import LogEntry

from chat_state import TranscriptsConfig
from chat_state.exceptions import LeaseLost
from chat_state.testing.helpers import outlast, wait_until
from tests.admin.pages import BASE, HOSTILE, confirm, links, outcome, page
from tests.support.backends import DATABASES
from tests.support.events import click, mention

pytestmark = pytest.mark.backends(*DATABASES, "redis")


def audit():
    entries = list(LogEntry.objects.order_by("id").values())
    assert not any(word in str(entries) for word in ("script", "U1"))
    return [entry["change_message"] for entry in entries]


@pytest.mark.backends(*DATABASES)
def test_release_spares_a_newer_holder_of_the_same_name(staff, store):
    test_release_frees_only_the_holder_that_was_on_the_page(staff, store, "same")


def test_release_frees_only_the_holder_that_was_on_the_page(staff, store, next_owner="other"):
    client = staff("view_lock", "release_lock")
    store.acquire_lock(HOSTILE, owner="same", ttl=600)
    [url] = links(page(client, "lock/"), "/release/")
    form = page(client, url)
    outlast(store, 0.01)
    store.force_lock(HOSTILE, owner=next_owner, ttl=600)
    assert "changed since you looked" in confirm(client, form)
    assert not store.acquire_lock(HOSTILE, owner="x", ttl=600)
    assert audit() == []
    confirm(client, page(client, links(page(client, "lock/"), "/release/")[0]))
    assert store.acquire_lock(HOSTILE, owner="x", ttl=600)
    assert audit() == ["Release"]


def test_a_released_lease_fences_its_holder_and_the_turn_runs_again(staff, make_channel, gate):
    client, channel = staff(), make_channel(concurrency="serial")

    @channel.on_message
    def answer(thread, message):
        if thread.attempt == 1:
            gate.wait()
        elif thread.attempt == 2:
            assert "changed since you looked" in confirm(client, form)
        thread.set_state(thread.attempt)

    with gate.holding(channel, mention(conversation=HOSTILE)) as first:
        listing = page(client, "lock/")
        assert ", pid " in listing
        form = page(client, links(listing, "/release_lease/")[0])
        confirm(client, form)
    assert isinstance(first.exception(), LeaseLost)
    assert (channel.resume(), channel.thread(HOSTILE).state(), audit()) == (1, 2, ["Release"])


@pytest.fixture
def bot(empty, make_channel):
    channel = make_channel()
    channel.token = channel.thread("c").approval("go", 1, choices=["yes"], allowed="anyone")["yes"]

    @channel.on_message
    def answer(thread, message):
        thread.set_state(1 / (thread.attempt - 1))

    for id_ in "abc":
        with suppress(ZeroDivisionError):
            channel.dispatch(mention(HOSTILE, id=id_))
    return channel


def test_retry_and_discard_one_or_many(staff, bot):
    client = staff()
    confirm(client, page(client, links(page(client, "turn/"), "/retry/?target")[0]))
    wait_until(lambda: bot.thread("c").state() == 1)
    assert len(bot.failed()) == 2
    chosen = re.findall(r'form="selected" name="target" value="([^"]+)', page(client, "turn/"))
    form = page(client, "turn/discard/", target=chosen)
    assert len(bot.failed()) == 2
    assert "Discarded</th><td>2<" in outcome(client, confirm(client, form))
    assert (bot.failed(), audit()) == ([], ["Retry", "Discard", "Discard"])
    recent = page(client, "/admin/")
    assert (recent.count("Retry: turn"), recent.count("Discard: turn")) == (1, 2)


def test_a_turn_whose_state_has_moved_on_finishes_when_it_is_retried_fresh(staff, make_channel):
    client, bot = staff("view_turn", "retry_turn"), make_channel()

    @bot.on_message
    def answer(thread, message):
        thread.set_state(asked := [*(thread.state() or []), "asked"])
        thread.set_state([*asked, 1 / (thread.attempt - 1)])

    def press(button):
        form = page(client, links(page(client, "turn/"), f"/{button}/?target")[0])
        return outcome(client, confirm(client, form))

    with suppress(ZeroDivisionError):
        bot.dispatch(mention())
    bot.thread("c").set_state(["later"])
    press("retry")
    assert "fresh=True" in bot.failed()[0].error
    press("retry_fresh")
    assert (bot.failed(), bot.thread("c").state()) == ([], ["later", "asked", 0.5])
    assert audit() == ["Retry", "Retry fresh"]


def test_an_entry_of_no_user_is_shown(staff, make_channel):
    client = staff()
    make_channel(transcripts=TranscriptsConfig()).thread("c").transcript.append("On its way")
    listing = page(client, "transcriptentry/")
    for shown in (listing, page(client, "conversation/open/", channel="bot", key="c")):
        assert "On its way" in shown
        assert all(
            page(client, url) for url in links(shown, "/transcriptentry/") if "export" not in url
        )


def test_revoke(staff, bot):
    client = staff("view_action", "revoke_action")
    [address] = links(page(client, "action/"), "/revoke/")
    bot.thread("c").approval("pay", {"order": 41}, choices=["yes"], allowed="anyone")
    asked = "".join(page(staff(), url) for url in links(page(staff(), "action/"), "/revoke/"))
    assert "order&quot;: 41" in asked and "<bdi>pay" in asked
    confirm(client, page(client, address))
    assert (bot.dispatch(click(bot.token)), audit()) == ("expired", ["Revoke"])


def test_each_operation_needs_its_own_permission(staff, bot, store):
    store.acquire_lock("k", owner="me", ttl=600)
    admin = staff()
    urls = {
        "retry_turn": links(page(admin, "turn/"), "/retry/")[0],
        "discard_turn": links(page(admin, "turn/"), "/discard/")[0],
        "revoke_action": links(page(admin, "action/"), "/revoke/")[0],
        "release_lock": links(page(admin, "lock/"), "/release/")[0],
        "export_user": f"{BASE}transcriptentry/export/?user=web:U1",
        "erase_user": f"{BASE}transcriptentry/erase/?user=web:U1",
    }
    views = ["view_turn", "view_action", "view_lock", "view_transcriptentry"]
    for permission, url in urls.items():
        all_others = staff(*views, *(urls.keys() - {permission}))
        assert all_others.post(url).status_code == staff(permission).post(url).status_code == 403
        assert url not in "".join(page(all_others, name) for name in ("turn/", "action/", "lock/"))
    assert 'type="checkbox"' not in page(staff(*views), "turn/")
    assert (len(bot.failed()), audit()) == (3, [])


def test_not_even_a_superuser_adds_edits_or_deletes(staff, bot):
    client, turn = staff(), bot.failed()[0].turn_id
    for path in ("turn/add/", "lock/add/", f"turn/{turn}/change/", f"turn/{turn}/delete/"):
        assert client.post(BASE + path, {"post": "yes"}).status_code in (403, 404)
    assert len(bot.failed()) == 3


def test_a_button_is_on_the_rows_page_and_only_for_those_who_may_use_it(staff, bot):
    for name, button in (("turn", "/retry/"), ("action", "/revoke/")):
        detail = page(staff(), links(page(staff(), f"{name}/"), "/change/")[0])
        assert links(detail, button) and ">None<" not in detail
    shown = page(
        staff("view_conversation", "retry_turn"), "conversation/open/", channel="bot", key="c"
    )
    assert links(shown, "/retry/") == []


def test_a_timer_is_cancelled_and_cannot_be_discarded(staff, bot):
    client = staff()
    bot.thread("c").schedule("nudge", after=7200)
    listing = page(client, "turn/", status="pending")
    assert "Timer: nudge" in listing and "fires in" in listing
    chosen = {"target": re.findall(r"turn/(\w{40})/change", listing)[0] + "."}
    assert b"Only a failed turn" in client.post(f"{BASE}turn/discard/", chosen, follow=True).content
    assert "Cancel: 1 done" in confirm(client, page(client, links(listing, "/cancel/")[0]))
    assert "Timer: nudge" not in page(client, "turn/")


def test_a_conversation_is_erased(staff, bot):
    client = staff("view_conversation", "erase_conversation")
    [erase] = links(page(client, "conversation/open/", channel="bot", key="c"), "/erase/")
    assert staff("view_conversation").post(erase).status_code == 403
    assert "turns: 3, timers: 0, actions: 1" in confirm(client, page(client, erase))
    assert list(bot.conversations()) == []
    assert b"No such conversation is stored" in client.get(erase, follow=True).content


def test_a_user_with_no_transcript_has_a_page_and_erasure_says_what_it_leaves(staff, bot):
    client = staff()
    shown = client.get(
        f"{BASE}transcriptentry/chat/", {"user": "U1 "}, follow=True
    ).content.decode()
    assert "<bdi>web:U1</bdi>" in shown and links(shown, "/conversation/")
    done = confirm(client, page(client, links(shown, "/erase/")[0]))
    assert "turns: 3" in done and "It leaves the state" in done and bot.failed() == []


def test_it_leads_back_only_to_this_site(staff, bot):
    response = staff().post(f"{BASE}turn/retry/?back=//example.com/")
    assert response.url == f"{BASE}turn/"

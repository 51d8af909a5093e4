from contextlib import suppress

import pytest
from django.contrib.admin.models import LogEntry

from chat_state.exceptions import LeaseLost
from chat_state.testing.helpers import outlast
from tests.admin.pages import BASE, HOSTILE, confirm, links, page
from tests.support.backends import DATABASES
from tests.support.events import click, mention

pytestmark = pytest.mark.backends(*DATABASES)


def audit():
    entries = list(LogEntry.objects.order_by("id").values())
    assert not any(word in str(entries) for word in ("script", "U1"))
    return [entry["change_message"] for entry in entries]


@pytest.mark.parametrize("next_owner", ["same", "other"])
def test_release_frees_only_the_holder_that_was_on_the_page(staff, store, next_owner):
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
    confirm(client, page(client, links(page(client, "turn/"), "/retry/")[0]))
    assert (len(bot.failed()), bot.thread("c").state()) == (2, 1)
    chosen = {"action": "discard", "_selected_action": [turn.turn_id for turn in bot.failed()]}
    form = client.post(f"{BASE}turn/", chosen).content.decode()
    assert len(bot.failed()) == 2
    assert "Discard: 2 done" in confirm(client, form)
    assert (bot.failed(), audit()) == ([], ["Retry", "Discard", "Discard"])


def test_revoke(staff, bot):
    client = staff("view_action", "revoke_action")
    confirm(client, page(client, links(page(client, "action/"), "/revoke/")[0]))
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
    bulk = {"action": "discard", "_selected_action": [bot.failed()[0].turn_id]}
    assert b"sure" not in staff(*views).post(f"{BASE}turn/", bulk, follow=True).content
    assert (len(bot.failed()), audit()) == (3, [])


def test_not_even_a_superuser_adds_edits_or_deletes(staff, bot):
    client, turn = staff(), bot.failed()[0].turn_id
    for path in ("turn/add/", "lock/add/", f"turn/{turn}/change/", f"turn/{turn}/delete/"):
        assert client.post(BASE + path, {"post": "yes"}).status_code == 403

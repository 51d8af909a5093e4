"""The defaults on a store that has only the eleven methods."""

import statistics
from contextlib import suppress
from itertools import count

import pytest

from chat_state import TranscriptsConfig
from chat_state.exceptions import StoreUnavailable
from chat_state.runtime.engine.admission import Admission
from chat_state.stores import MemoryStore
from tests.support.events import mention, texts

pytestmark = pytest.mark.backends("memory")


class Counting(MemoryStore):
    calls, fail_at = 0, None

    def get(self, key, default=None):
        self.calls += 1
        return super().get(key, default)

    def set(self, key, value, ttl=None):
        self.calls += 1
        if self.fail_at is not None and self.calls >= self.fail_at:
            raise StoreUnavailable("down")
        return super().set(key, value, ttl)


def test_an_outage_at_any_write_leaves_no_half_recorded_turn(make_channel, monkeypatch):
    monkeypatch.setattr("chat_state.stores.outages._PAUSES", (3600,))
    for fail_at in count(1):
        store = Counting()
        channel = make_channel(adapter=store, concurrency="serial")
        channel.on_message(lambda thread, message: thread.set_state(message.text))
        store.fail_at = fail_at
        with suppress(StoreUnavailable):
            Admission(channel.setup, mention()).admit()
            break
        store.fail_at = None
        channel.dispatch(mention())
        assert (channel.thread("c").state(), channel.resume()) == ("hi", 0)
    assert fail_at > 10


def test_the_cost_of_a_transcript_does_not_grow_with_it(make_channel):
    costs = []
    for size in (300, 3000):
        store, calls = Counting(), []
        transcripts = make_channel(adapter=store, transcripts=TranscriptsConfig()).transcripts
        for number in range(size + 1):
            store.calls = 0
            transcripts.append("u", str(number), role="user", conversation="c", platform="web")
            calls.append(store.calls)
        assert texts(transcripts.list("u", limit=20))[-1] == str(size)
        costs.append(statistics.median(calls[-99:]))
    assert costs[0] == costs[1]


def test_a_users_key_cannot_meet_a_record_of_ours(store):
    store.list_append("k", 1)
    for key in ("k", "list:k", "chat_state:list:k", "chat_state:lock", "chat_state:pending"):
        store.set(key, "mine")
        store.acquire_lock(key, owner="me", ttl=600)
    assert store.list_range("k") == [1]

import asyncio
import json
from datetime import UTC, datetime, timedelta
from typing import Any

import pytest

from chat_state.exceptions import InvalidValue
from chat_state.stores import StateStore
from chat_state.stores.codec import MAX_BYTES, MAX_DEPTH
from chat_state.testing.helpers import BRIEF, LONG, outlast


def _nested(levels: int) -> Any:
    value: Any = 1
    for _ in range(levels):
        value = [value]
    return value


KEPT = {
    "none": None,
    "falsy": [False, 0, 0.0, -0.0, "", [], {}],
    "nul": "a\0b",
    "lone surrogate": {"\udc00": "\\\ud800"},
    "scripts": "\U0001f600 \u05e9\u05dc\u05d5\u05dd \u2028 \ufdd0 %s %(x)s ' \" \\",
    "numbers": [1e100, 0.1, 5e-324, 2**200, -(2**63) - 1],
    "key order": {"b": 1, "aa": 2, "a": 3},
    "deepest": _nested(MAX_DEPTH),
}
REFUSED = {
    "datetime": datetime(2020, 1, 1, tzinfo=UTC),
    "set": {1},
    "bytes": b"x",
    "nan": [float("nan")],
    "infinity": float("inf"),
    "number as key": {"a": {1: "x"}},
    "split pair": chr(0xD83D) + chr(0xDE00),
    "too deep": _nested(MAX_DEPTH + 1),
}
LOOKALIKES = [
    "Ab",
    "aB",
    "\xe9",
    "e",
    "e\u0301",
    "a",
    "a ",
    "\U0001f600",
    "\U0001f601",
    "a\0",
    "\ud800",
]


class ValueContract:
    """Values and subscriptions come back as they were stored."""

    def test_subscriptions_are_idempotent(self, store: StateStore, key: str) -> None:
        store.unsubscribe(key)
        store.subscribe(key)
        store.subscribe(key)
        assert store.is_subscribed(key) is True
        store.unsubscribe(key)
        assert store.is_subscribed(key) is False

    @pytest.mark.parametrize("name", KEPT)
    def test_a_value_comes_back_equal(self, store: StateStore, key: str, name: str) -> None:
        value = KEPT[name]
        assert store.set(key, value) == value
        store.list_append(key, value)
        store.enqueue(key, value)
        found = [store.get(key, "?"), store.list_range(key)[0], store.dequeue(key, "?")]
        assert json.dumps([*found, store.consume(key, "?")]) == json.dumps([value] * 4)

    @pytest.mark.parametrize("name", REFUSED)
    def test_what_would_not_is_refused(self, store: StateStore, key: str, name: str) -> None:
        store.set(key, "before")
        for write in (store.set, store.set_if_absent, store.list_append, store.enqueue):
            with pytest.raises(InvalidValue):
                write(key, REFUSED[name])
        assert (store.get(key), store.list_range(key), store.queue_depth(key)) == ("before", [], 0)

    def test_the_size_limit_is_exact(self, store: StateStore, key: str) -> None:
        largest = "x" * (MAX_BYTES - 2)
        store.set(key, largest)
        store.list_append(key, largest)
        with pytest.raises(InvalidValue):
            store.set(key, largest + "x")
        assert store.consume(key) == largest
        assert store.list_range(key) == [largest]
        store.list_delete(key)

    def test_a_stored_value_is_a_copy(self, store: StateStore, key: str) -> None:
        value = {"items": [1], "pair": (1, 2)}
        store.set(key, value)
        value.clear()
        store.get(key)["items"].append(2)
        assert store.get(key) == {"items": [1], "pair": [1, 2]}

    def test_keys_are_compared_exactly(self, store: StateStore, key: str) -> None:
        keys = [key + each for each in LOOKALIKES] + [key.ljust(4095) + last for last in "ab"]
        for number, each in enumerate(keys):
            assert not store.is_subscribed(each)
            store.subscribe(each)
            assert store.set_if_absent(each, number)
            assert store.acquire_lock(each, owner="me", ttl=LONG)
            assert store.list_append(each, number) == 1
        assert [store.get(each) for each in keys] == list(range(len(keys)))

    @pytest.mark.parametrize("bad", ["", "k" * 4097, None, 7], ids=["empty", "long", "none", "int"])
    def test_bad_keys_are_refused(self, store: StateStore, bad: Any) -> None:
        for call in (store.get, store.delete, store.subscribe, store.list_range, store.dequeue):
            with pytest.raises(InvalidValue):
                call(bad)
        with pytest.raises(InvalidValue):
            store.acquire_lock(bad, owner="me", ttl=LONG)

    @pytest.mark.parametrize("ttl", [0, -1, float("nan"), float("inf"), timedelta(0), "5", True])
    def test_bad_ttls_are_refused(self, store: StateStore, key: str, ttl: Any) -> None:
        for write in (store.set, store.set_if_absent, store.list_append):
            with pytest.raises(InvalidValue):
                write(key, 1, ttl=ttl)
        for take in (store.acquire_lock, store.force_lock, store.extend_lock):
            with pytest.raises(InvalidValue):
                take(key, owner="me", ttl=ttl)
        assert store.get(key) is None

    def test_keyspaces_are_separate(self, store: StateStore, key: str) -> None:
        store.subscribe(key)
        assert store.acquire_lock(key, owner="me", ttl=LONG)
        assert (store.list_append(key, "list"), store.enqueue(key, "queue")) == (1, 1)
        assert store.set_if_absent(key, "value")
        store.delete(key)
        assert store.get(key, "gone") == "gone"
        assert store.is_subscribed(key)
        assert store.release_lock(key, owner="me")
        assert (store.list_range(key), store.dequeue(key)) == (["list"], "queue")

    def test_an_expired_value_is_absent(self, store: StateStore, key: str) -> None:
        store.set(key, "old", timedelta(seconds=BRIEF))
        outlast(store)
        assert (store.get(key, "gone"), store.consume(key, "gone")) == ("gone", "gone")
        assert store.set_if_absent(key, None) is True
        assert store.set_if_absent(key, "newer", BRIEF) is False
        outlast(store)
        assert store.get(key, "gone") is None

    def test_set_replaces_the_ttl(self, store: StateStore, key: str) -> None:
        store.set(key, 1, BRIEF)
        store.set(key, 2)
        outlast(store)
        assert store.get(key) == 2
        store.set(key, 3, BRIEF)
        outlast(store)
        assert store.get(key) is None

    def test_cleanup_spares_what_is_live(self, store: StateStore, key: str) -> None:
        for name, ttl in ((key, LONG), (key + "brief", BRIEF)):
            store.set(name, 1, ttl)
            store.list_append(name, 1, ttl=ttl)
            store.acquire_lock(name, owner="me", ttl=ttl)
        outlast(store)
        assert {"values", "locks", "lists"} <= store.cleanup_expired(batch_size=2).keys()
        assert (store.get(key), store.list_range(key)) == (1, [1])
        assert store.release_lock(key, owner="me")
        assert store.list_append(key + "brief", 2) == 1

    def test_async_twins_share_the_data(self, store: StateStore, key: str) -> None:
        async def use() -> list[Any]:
            async with store.alock(key):
                return [
                    await store.aset(key, 1),
                    await store.aget(key),
                    await store.aenqueue(key, 2),
                ]

        assert asyncio.run(use()) == [1, 1, 1]
        assert (store.get(key), store.dequeue(key)) == (1, 2)

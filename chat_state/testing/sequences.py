from itertools import product
from typing import Any

import pytest

from chat_state.exceptions import InvalidValue, QueueFull
from chat_state.stores import StateStore
from chat_state.testing.helpers import BRIEF, LONG, outlast


class SequenceContract:
    """Lists and queues keep their order and their bounds."""

    def test_a_list_keeps_its_newest(self, store: StateStore, key: str) -> None:
        assert [store.list_append(key, n, max_len=3) for n in range(5)] == [1, 2, 3, 3, 3]
        assert store.list_range(key) == [2, 3, 4]
        assert store.list_append(key, 5, max_len=1) == 1
        assert store.list_range(key) == [5]

    def test_ranges_follow_slice_rules(self, store: StateStore, key: str) -> None:
        for number in range(6):
            store.list_append(key, number, max_len=4)
        bounds = [-(10**30), -5, -4, -1, 0, 1, 3, 4, 10**30]
        for start, stop in product(bounds, [*bounds, None]):
            assert store.list_range(key, start, stop) == [2, 3, 4, 5][start:stop], (start, stop)

    def test_trim_and_delete(self, store: StateStore, key: str) -> None:
        store.list_trim(key, 2)
        for number in range(4):
            store.list_append(key, number)
        store.list_trim(key, 9)
        store.list_trim(key, 2)
        assert store.list_append(key, 4) == 3
        assert store.list_range(key) == [2, 3, 4]
        store.list_delete(key)
        assert (store.list_range(key), store.list_append(key, 5)) == ([], 1)

    def test_the_ttl_covers_the_whole_list(self, store: StateStore, key: str) -> None:
        store.list_append(key, 1, ttl=LONG)
        store.list_append(key, 2, ttl=BRIEF)
        outlast(store)
        assert store.list_range(key) == []
        assert store.list_append(key, 3) == 1
        outlast(store)
        assert store.list_range(key) == [3]

    def test_an_append_without_a_ttl_keeps_the_expiry(self, store: StateStore, key: str) -> None:
        store.list_append(key, 1, ttl=0.5)
        in_time = store.list_append(key, 2) == 2
        outlast(store, 0.5)
        assert store.list_range(key) == ([] if in_time else [2])

    def test_a_queue_is_first_in_first_out(self, store: StateStore, key: str) -> None:
        assert [store.enqueue(key, value) for value in ("a", None, "c")] == [1, 2, 3]
        assert [store.dequeue(key, "empty") for _ in range(4)] == ["a", None, "c", "empty"]
        assert store.queue_depth(key) == 0

    def test_a_full_queue(self, store: StateStore, key: str) -> None:
        for value in "ab":
            store.enqueue(key, value, max_size=2)
        with pytest.raises(QueueFull):
            store.enqueue(key, "refused", max_size=2)
        assert store.enqueue(key, "dropped", max_size=2, on_full="drop-newest") == 2
        assert store.enqueue(key, "c", max_size=2, on_full="drop-oldest") == 2
        assert [store.dequeue(key) for _ in range(3)] == ["b", "c", None]

    @pytest.mark.parametrize("bad", [-1, 0, 1.5, "3"])
    def test_bad_bounds_are_refused(self, store: StateStore, key: str, bad: Any) -> None:
        with pytest.raises(InvalidValue):
            store.list_append(key, 1, max_len=bad)
        with pytest.raises(InvalidValue):
            store.enqueue(key, 1, max_size=bad)
        with pytest.raises(InvalidValue):
            store.enqueue(key, 1, on_full=bad)

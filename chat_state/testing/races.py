from collections.abc import Callable
from contextlib import suppress
from threading import Barrier

import pytest

from chat_state.exceptions import QueueFull
from chat_state.stores import StateStore
from chat_state.testing.helpers import BRIEF, LONG, in_threads, outlast

THREADS = 6
ROUNDS = 40


def _winners(keys: list[str], attempt: Callable[[str, int], object]) -> set[int]:
    """Race all threads on each key, and return the set of the rounds' counts of winners."""

    def race(number: int, barrier: Barrier) -> list[bool]:
        results = []
        for key in keys:
            barrier.wait()
            results.append(bool(attempt(key, number)))
        return results

    return {sum(round_) for round_ in zip(*in_threads(THREADS, race), strict=True)}


class RaceContract:
    """Operations that must be atomic stay atomic when threads race."""

    @pytest.fixture
    def keys(self, key: str) -> list[str]:
        return [f"{key}:{number}" for number in range(ROUNDS)]

    def test_one_wins_a_lock(self, store: StateStore, keys: list[str]) -> None:
        for key in keys[::2]:
            store.acquire_lock(key, owner="gone", ttl=BRIEF)
        outlast(store)
        assert _winners(keys, lambda key, n: store.acquire_lock(key, owner=str(n), ttl=LONG)) == {1}

    def test_one_wins_an_absent_key(self, store: StateStore, keys: list[str]) -> None:
        for key in keys[::2]:
            store.set(key, "expired", BRIEF)
        outlast(store)
        assert _winners(keys, store.set_if_absent) == {1}

    def test_one_consumes_a_value(self, store: StateStore, keys: list[str]) -> None:
        for key in keys:
            store.set(key, "prize")
        assert _winners(keys, lambda key, _: store.consume(key)) == {1}

    def test_a_list_loses_no_append(self, store: StateStore, key: str) -> None:
        lengths = in_threads(THREADS, lambda n, _: [store.list_append(key, n) for _ in range(10)])
        assert sorted(n for own in lengths for n in own) == list(range(1, THREADS * 10 + 1))
        assert sorted(store.list_range(key)) == sorted(list(range(THREADS)) * 10)

    def test_a_queue_keeps_its_bound(self, store: StateStore, key: str) -> None:
        def fill(number: int, barrier: Barrier) -> None:
            barrier.wait()
            for item in range(10):
                with suppress(QueueFull):
                    store.enqueue(key, f"{number}:{item}", max_size=THREADS * 3)

        in_threads(THREADS, fill)
        assert store.queue_depth(key) == THREADS * 3
        taken = in_threads(THREADS, lambda *_: [store.dequeue(key) for _ in range(3)])
        assert len({item for own in taken for item in own} - {None}) == THREADS * 3

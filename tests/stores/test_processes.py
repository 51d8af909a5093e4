"""Eight processes on one key."""

from contextlib import suppress

import pytest

from chat_state.exceptions import QueueFull
from chat_state.testing.helpers import outlast
from tests.support.backends import SHARED

pytestmark = pytest.mark.backends(*SHARED)
KEYS = [f"k{number}" for number in range(20)]


def winners(children, attempt):
    def race(number, barrier):
        return [barrier.wait() >= 0 and bool(attempt(key, number)) for key in KEYS]

    return [sum(results) for results in zip(*children.race(8, race), strict=True)]


def test_one_acquires_a_free_or_expired_lock(store, children):
    for key in KEYS[::2]:
        store.acquire_lock(key, owner="gone", ttl=0.01)
    outlast(store)
    counts = winners(children, lambda key, n: store.acquire_lock(key, owner=str(n), ttl=600))
    assert counts == [1] * len(KEYS)


def test_one_sets_an_absent_or_expired_key(store, children):
    for key in KEYS[::2]:
        store.set(key, "never swept", 0.01)
    outlast(store)
    assert winners(children, store.set_if_absent) == [1] * len(KEYS)


def test_one_consumes(store, children):
    for key in KEYS:
        store.set(key, "prize")
    assert winners(children, lambda key, n: store.consume(key)) == [1] * len(KEYS)


def test_holders_of_a_lock_never_overlap(store, children, tape):
    def hold(number, barrier):
        for _ in range(8):
            with store.lock("k", wait=60):
                tape.add("in", number)
                tape.add("out", number)

    children.race(8, hold)
    assert [kind for kind, _ in tape.read()] == ["in", "out"] * 64


def test_a_list_cap_is_exact(store, children):
    def append(number, barrier):
        barrier.wait()
        return [store.list_append("k", [number, item], max_len=5) for item in range(15)]

    lengths = sorted(length for own in children.race(8, append) for length in own)
    assert lengths == [1, 2, 3, 4] + [5] * 116
    assert len(store.list_range("k")) == 5


def test_a_queue_bound_is_exact_and_no_pop_comes_up_empty(store, children):
    def fill_then_empty(number, barrier):
        accepted = 0
        for item in range(10):
            with suppress(QueueFull):
                accepted += bool(store.enqueue("k", f"{number}:{item}", max_size=24))
        barrier.wait()
        return accepted, [store.dequeue("k") for _ in range(3)]

    results = children.race(8, fill_then_empty)
    assert sum(accepted for accepted, _ in results) == 24
    assert len({item for _, taken in results for item in taken} - {None}) == 24


def test_prefixes_do_not_meet(make_store, store):
    first, second = make_store(store.key_prefix), make_store(f"{store.key_prefix}:b")
    first.subscribe("b:c")
    assert first.set_if_absent("b:c", 1) and second.set_if_absent("c", 2)
    assert first.acquire_lock("b:c", owner="x", ttl=9) and second.acquire_lock(
        "c", owner="x", ttl=9
    )
    assert (first.list_append("b:c", 1), second.list_append("c", 2)) == (1, 1)
    assert not second.is_subscribed("c")
    assert not second.get("b:c")

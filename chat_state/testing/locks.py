from typing import Any

import pytest

from chat_state.exceptions import InvalidValue, LeaseLost, LockTimeout
from chat_state.stores import StateStore
from chat_state.testing.helpers import BRIEF, LONG, outlast


class LockContract:
    """Locks have one holder, and expire."""

    def test_a_held_lock_refuses_everyone(self, store: StateStore, key: str) -> None:
        assert store.acquire_lock(key, owner="a", ttl=LONG) is True
        assert store.acquire_lock(key, owner="a", ttl=LONG) is False
        assert store.acquire_lock(key, owner="b", ttl=LONG) is False

    def test_only_the_owner_releases_or_extends(self, store: StateStore, key: str) -> None:
        store.acquire_lock(key, owner="a", ttl=LONG)
        for other in ("A", "a ", "\xe1"):
            assert store.extend_lock(key, owner=other, ttl=LONG) is False
            assert store.release_lock(key, owner=other) is False
        assert store.release_lock(key, owner="a") is True
        assert store.release_lock(key, owner="a") is False
        assert store.acquire_lock(key, owner="b", ttl=LONG) is True

    def test_an_expired_lock_is_free_and_stays_lost(self, store: StateStore, key: str) -> None:
        store.acquire_lock(key, owner="old", ttl=BRIEF)
        outlast(store)
        assert store.extend_lock(key, owner="old", ttl=LONG) is False
        assert store.release_lock(key, owner="old") is False
        assert store.acquire_lock(key, owner="new", ttl=LONG) is True
        assert store.release_lock(key, owner="old") is False
        assert store.release_lock(key, owner="new") is True

    def test_extend_sets_the_time_left(self, store: StateStore, key: str) -> None:
        store.acquire_lock(key, owner="a", ttl=LONG)
        assert store.extend_lock(key, owner="a", ttl=BRIEF) is True
        outlast(store)
        assert store.acquire_lock(key, owner="b", ttl=LONG) is True

    def test_force_takes_it_from_anyone(self, store: StateStore, key: str) -> None:
        assert store.force_lock(key, owner="a", ttl=LONG) is True
        assert store.force_lock(key, owner="b", ttl=LONG) is True
        assert store.release_lock(key, owner="a") is False
        assert store.release_lock(key, owner="b") is True

    def test_a_lock_needs_a_ttl(self, store: StateStore, key: str) -> None:
        never: Any = None
        with pytest.raises(InvalidValue):
            store.acquire_lock(key, owner="a", ttl=never)

    def test_a_block_holds_its_lock_past_the_ttl(self, store: StateStore, key: str) -> None:
        with store.lock(key, ttl=1):
            outlast(store, 1.2)
            with pytest.raises(LockTimeout), store.lock(key, wait=BRIEF):
                pass
        assert store.acquire_lock(key, owner="next", ttl=LONG)

    def test_a_block_waits_for_the_lock(self, store: StateStore, key: str) -> None:
        store.acquire_lock(key, owner="gone", ttl=BRIEF)
        with store.lock(key, wait=30):
            assert not store.acquire_lock(key, owner="other", ttl=LONG)

    def test_a_block_that_lost_its_lock_says_so(self, store: StateStore, key: str) -> None:
        with pytest.raises(LeaseLost), store.lock(key):
            store.force_lock(key, owner="thief", ttl=LONG)
        assert store.release_lock(key, owner="thief")

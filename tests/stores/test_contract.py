from threading import Barrier, current_thread, main_thread

import pytest

from chat_state.stores import MemoryStore, StateStore
from chat_state.testing import StateStoreContract
from chat_state.testing.races import THREADS
from tests.support.eleven import FileStore


class TestStore(StateStoreContract):
    @pytest.fixture
    def store(self, make_store, key):
        return make_store(key)


def test_the_file_store_has_only_the_eleven_methods():
    overridden = {name for name in vars(FileStore) if hasattr(StateStore, name) and name[0] != "_"}
    assert overridden == StateStore.__abstractmethods__
    assert len(overridden) == 11


class ChecksThenActs(MemoryStore):
    """All rivals check before any acts, as a round trip to a server can have it."""

    all_have_checked = Barrier(THREADS, timeout=60)

    def set_if_absent(self, key, value, ttl=None):
        is_absent = self.get(key, self) is self
        self.all_have_checked.wait()
        if is_absent:
            self.set(key, value, ttl)
        return is_absent

    def acquire_lock(self, key, *, owner, ttl):
        is_free = self._live(self._locks, key) is None
        if current_thread() is not main_thread():
            self.all_have_checked.wait()
        return is_free and self.force_lock(key, owner=owner, ttl=ttl)


@pytest.mark.parametrize("check", ["test_one_wins_an_absent_key", "test_one_wins_a_lock"])
def test_the_contract_catches_a_store_that_is_not_atomic(check):
    with pytest.raises(AssertionError):
        getattr(StateStoreContract(), check)(ChecksThenActs(), ["expired", "new"])

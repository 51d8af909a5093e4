import time

import pytest

from chat_state.stores import MemoryStore, StateStore
from chat_state.testing import StateStoreContract
from tests.support.eleven import FileStore


class TestStore(StateStoreContract):
    @pytest.fixture
    def store(self, make_store, key):
        return make_store(key)


def test_the_file_store_has_only_the_eleven_methods():
    overridden = {name for name in vars(FileStore) if hasattr(StateStore, name) and name[0] != "_"}
    assert overridden == StateStore.__abstractmethods__
    assert len(overridden) == 11


class ChecksThenSets(MemoryStore):
    def set_if_absent(self, key, value, ttl=None):
        if self.get(key, self) is not self:
            return False
        self.set(key, value, ttl)
        return True


class ChecksThenLocks(MemoryStore):
    def acquire_lock(self, key, *, owner, ttl):
        free = self._live(self._locks, key) is None
        time.sleep(0)  # A round trip to a server would let other threads run, too.
        return free and self.force_lock(key, owner=owner, ttl=ttl)


@pytest.mark.parametrize(
    ("broken", "check"),
    [(ChecksThenSets, "test_one_wins_an_absent_key"), (ChecksThenLocks, "test_one_wins_a_lock")],
)
def test_the_contract_catches_a_store_that_is_not_atomic(broken, check):
    with pytest.raises(AssertionError):
        getattr(StateStoreContract(), check)(broken(), [f"k{n}" for n in range(400)])

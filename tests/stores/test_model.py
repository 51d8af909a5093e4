"""Each store against a plain model, over seeded random histories."""

from uuid import uuid4

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from chat_state.exceptions import QueueFull
from chat_state.testing.helpers import outlast

keys = st.sampled_from(["a", "A", "a "])
owners = st.sampled_from(["me", "you"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e200, 1e200) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
GONE = 0.001
ttls = st.sampled_from([None, 600, 600, GONE])
caps = st.none() | st.integers(1, 3)
bounds = st.integers(-4, 4)


class Model(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        self.store, self.subscribed = store, set()
        self.values, self.locks, self.lists, self.queues = {}, {}, {}, {}

    def put(self, table, key, value, ttl):
        table[key] = value
        if ttl == GONE:
            outlast(self.store, GONE)
            del table[key]

    @rule(key=keys, on=st.booleans())
    def subscription(self, key, on):
        assert self.store.is_subscribed(key) == (key in self.subscribed)
        (self.store.subscribe if on else self.store.unsubscribe)(key)
        (self.subscribed.add if on else self.subscribed.discard)(key)

    @rule(key=keys, value=values, ttl=ttls, only_if_absent=st.booleans())
    def write(self, key, value, ttl, only_if_absent):
        if only_if_absent:
            assert self.store.set_if_absent(key, value, ttl) == (key not in self.values)
        else:
            self.store.set(key, value, ttl)
        if not only_if_absent or key not in self.values:
            self.put(self.values, key, value, ttl)

    @rule(key=keys, then=st.sampled_from(["get", "consume", "delete"]))
    def read(self, key, then):
        assert self.store.get(key, "?") == self.values.get(key, "?")
        if then == "consume":
            assert self.store.consume(key, "?") == self.values.pop(key, "?")
        elif then == "delete":
            self.store.delete(key)
            self.values.pop(key, None)

    @rule(key=keys, owner=owners, ttl=ttls.filter(bool), how=st.sampled_from([0, 1, 2]))
    def take_lock(self, key, owner, ttl, how):
        call, expected = [
            (self.store.acquire_lock, key not in self.locks),
            (self.store.extend_lock, self.locks.get(key) == owner),
            (self.store.force_lock, True),
        ][how]
        assert call(key, owner=owner, ttl=ttl) == expected
        if expected:
            self.put(self.locks, key, owner, ttl)

    @rule(key=keys, owner=owners)
    def release(self, key, owner):
        held = self.locks.get(key) == owner
        assert self.store.release_lock(key, owner=owner) == held
        if held:
            del self.locks[key]

    @rule(key=keys, value=values, cap=caps, ttl=ttls)
    def append(self, key, value, cap, ttl):
        items = [*self.lists.get(key, []), value][-(cap or 999) :]
        assert self.store.list_append(key, value, max_len=cap, ttl=ttl) == len(items)
        self.put(self.lists, key, items, ttl)

    @rule(key=keys, start=bounds, stop=st.none() | bounds, keep=st.none() | st.integers(0, 3))
    def range_then_trim(self, key, start, stop, keep):
        items = self.lists.get(key, [])
        assert self.store.list_range(key, start, stop) == items[start:stop]
        if keep is not None:
            self.store.list_trim(key, keep)
            self.lists[key] = items[-keep:] if keep else []

    @rule(key=keys, value=values, cap=caps, on_full=st.sampled_from(["raise", "drop-oldest"]))
    def enqueue(self, key, value, cap, on_full):
        items = self.queues.get(key, [])
        refused = on_full == "raise" and cap is not None and len(items) >= cap
        try:
            depth = self.store.enqueue(key, value, max_size=cap, on_full=on_full)
        except QueueFull:
            assert refused
        else:
            self.queues[key] = [*items, value][-(cap or 999) :]
            assert (refused, depth) == (False, len(self.queues[key]))

    @rule(key=keys)
    def dequeue(self, key):
        items = self.queues.get(key, [])
        assert self.store.queue_depth(key) == len(items)
        assert self.store.dequeue(key, "?") == (items.pop(0) if items else "?")

    @rule()
    def clean_up(self):
        self.store.cleanup_expired(batch_size=1)


def test_the_store_agrees_with_the_model(make_store):
    run_state_machine_as_test(
        seed(20)(lambda: Model(make_store(uuid4().hex))),
        settings=settings(
            max_examples=15,
            stateful_step_count=40,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )

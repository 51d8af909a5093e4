"""Keeps calls within an outlet's rate limits, across all turns and processes."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import monotonic

from chat_state.process.threads import per_process
from chat_state.stores import StateStore
from chat_state.stores.ids import digest

Limits = Mapping[str, float]


class Pace:
    """A rate limiter: each call sets a value in the store that lasts for the call's pause.

    This process's turns first wait in memory, before they ask the store.
    """

    def __init__(self, store: StateStore) -> None:
        self._store, self._mutex = store, threading.Lock()
        self._free_at: dict[str, float] = {}
        self._waiting = Counter[str]()

    @classmethod
    def of(cls, store: StateStore) -> "Pace":
        return per_process(store, "pace", lambda: cls(store))

    def take(self, limits: Limits, *, is_draft: bool) -> float:
        """Return 0 if the call may be made now, or else the seconds until another try.

        A draft gives way to any finished reply that waits for the same limit.
        """
        limits = {name: pause for name, pause in limits.items() if pause}
        with self._mutex:
            now = monotonic()
            self._free_at = {name: at for name, at in self._free_at.items() if at > now}
            waits = [self._free_at[name] - now for name in limits if name in self._free_at]
            waits += [pause for name, pause in limits.items() if is_draft and self._waiting[name]]
            if waits:
                return max(waits)
            self._free_at |= {name: now + pause for name, pause in limits.items()}
        for name, pause in limits.items():
            if not self._store.set_if_absent(f"chat_state:pace:{digest(name)}", True, pause):
                self.count_from_now(dict.fromkeys(limits, pause / 4))
                return pause if is_draft else pause / 4
        return 0

    def count_from_now(self, limits: Limits) -> None:
        """Start these limits' pauses afresh, in this process.

        This is also done after a call, which the platform may have counted only as it ended.
        """
        with self._mutex:
            self._free_at |= {name: monotonic() + pause for name, pause in limits.items()}

    @contextmanager
    def waiting(self, limits: Limits) -> Iterator[None]:
        with self._mutex:
            self._waiting += Counter(limits.keys())
        try:
            yield
        finally:
            with self._mutex:
                self._waiting -= Counter(limits.keys())

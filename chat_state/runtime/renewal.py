"""Renews all of one store's leases together, and notices those that have been taken."""

import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Protocol

from chat_state.exceptions import StoreUnavailable
from chat_state.process.heartbeat import heartbeat
from chat_state.process.threads import Pool, one_for
from chat_state.stores import StateStore
from chat_state.stores.records import Fence
from chat_state.stores.renewing_lock import renewal_delay, retry_delay

# So that a turn that was ended elsewhere stops within about a second, whatever its lease.
_CHECK_EVERY = 0.8
# Keeps one statement under SQLite's limit on parameters.
_AT_ONCE = 10_000


class Renewable(Protocol):
    """A lease, as the keeper sees it."""

    fence: Fence
    length: float
    saw_outage: bool

    def mark_lost(self) -> None:
        """The store says that it is no longer live."""


class Keeper:
    """Each store has its own, with its own threads, so that one which hangs delays no other."""

    def __init__(self, store: StateStore) -> None:
        self._store, self._mutex = store, threading.Lock()
        # A second and third thread take over while the first one's connection is silent.
        self._pool = Pool("renewal", 3, renews=True)
        self._renew_at: dict[Renewable, float] = {}
        self._check_at: dict[Renewable, float] = {}
        self._unanswered: set[Renewable] = set()

    @classmethod
    def of(cls, store: StateStore) -> "Keeper":
        """This process's keeper for the store."""
        return one_for(store, "keeper", lambda: cls(store))

    def add(self, lease: Renewable) -> None:
        """Keep a lease that has just been granted."""
        now, delay = monotonic(), renewal_delay(lease.length)
        with self._mutex:
            self._renew_at[lease], self._check_at[lease] = now + delay, now + _CHECK_EVERY
        heartbeat.after(min(delay, _CHECK_EVERY), self._beat)

    def remove(self, lease: Renewable) -> None:
        """Leave it alone from now on."""
        with self._mutex:
            self._renew_at.pop(lease, None)
            self._check_at.pop(lease, None)
            self._unanswered.discard(lease)

    def _beat(self) -> None:
        now = monotonic()
        with self._mutex:
            # Those that are nearly due come along, or leases would drift into a call each.
            renewing = _due(self._renew_at, now, lambda lease: renewal_delay(lease.length) / 2)
            checking = _due(self._check_at, now, lambda lease: _CHECK_EVERY / 2) - renewing
            overdue = renewing & self._unanswered
            self._unanswered |= renewing
            for lease in renewing:
                self._renew_at[lease] = now + retry_delay(lease.length)
                lease.saw_outage |= lease in overdue
            self._check_at |= dict.fromkeys(renewing | checking, now + _CHECK_EVERY)
            if self._renew_at:
                times = (*self._renew_at.values(), *self._check_at.values())
                heartbeat.after(min(times) - now, self._beat)
        if renewing and self._pool.load < self._pool.limit:
            self._pool.start(partial(self._renew, list(renewing), bool(overdue)))
        if checking and not self._pool.load:
            self._pool.start(partial(self._check, list(checking)))

    def _renew(self, leases: list[Renewable], afresh: bool) -> None:
        turns = self._store.storage.turns
        if afresh:
            turns.reconnect()
        for start in range(0, len(leases), _AT_ONCE):
            batch, asked_at = leases[start : start + _AT_ONCE], monotonic()
            try:
                left = turns.renew_all({lease.fence: lease.length for lease in batch})
            except StoreUnavailable:
                for lease in batch:
                    lease.saw_outage = True
                continue
            with self._mutex:
                self._unanswered.difference_update(batch)
                for lease in batch:
                    if lease.fence in left and lease in self._renew_at:
                        # One that was passed over for being locked has less left, so is due sooner.
                        used = lease.length - left[lease.fence]
                        at = asked_at + renewal_delay(lease.length) - used
                        self._renew_at[lease] = max(at, self._renew_at[lease])
                        lease.saw_outage = used > renewal_delay(lease.length)
            self._drop_lost(batch, left)

    def _check(self, leases: list[Renewable]) -> None:
        try:
            left = self._store.storage.turns.time_left([lease.fence for lease in leases])
        except StoreUnavailable:
            return
        self._drop_lost(leases, left)

    def _drop_lost(self, leases: list[Renewable], left: dict[Fence, float]) -> None:
        for lease in leases:
            if lease.fence not in left:
                self.remove(lease)
                lease.mark_lost()


def _due(
    times: dict[Renewable, float], now: float, slack: Callable[[Renewable], float]
) -> set[Renewable]:
    if not any(at <= now for at in times.values()):
        return set()
    return {lease for lease, at in times.items() if at - slack(lease) <= now}

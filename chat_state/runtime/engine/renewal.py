"""Renews all of one store's leases together, and notices those that have been taken."""

import threading
from collections.abc import Callable
from functools import partial
from time import monotonic

from chat_state.exceptions import StoreUnavailable
from chat_state.process.heartbeat import heartbeat
from chat_state.process.threads import Pool, per_process
from chat_state.runtime.effects.lease import Lease
from chat_state.stores import StateStore
from chat_state.stores.records import Fence
from chat_state.stores.renewing_lock import renewal_delay, retry_delay

# So that a turn that was ended elsewhere stops within about a second, whatever its lease.
_CHECK_EVERY = 0.8
# Keeps one statement under SQLite's limit on parameters.
_AT_ONCE = 10_000


class _Claimed:
    """A lease whose claim has been sent, and whose ``Lease`` does not exist yet.

    The store may not have it yet either, so it is never taken for lost.
    """

    saw_outage = False

    def __init__(self, fence: Fence, length: float) -> None:
        self.fence, self.length = fence, length


Held = Lease | _Claimed


class Renewals:
    """Keeps one store's leases alive.

    Each store has its own, with its own threads, so that a store which hangs delays no other.
    """

    def __init__(self, store: StateStore) -> None:
        self._store, self._mutex = store, threading.Lock()
        # A second and third thread take over while the first one's connection is silent.
        self._pool = Pool("renewal", 3, renews=True)
        self._renew_at: dict[Held, float] = {}
        self._check_at: dict[Held, float] = {}
        self._unanswered: set[Held] = set()

    @classmethod
    def of(cls, store: StateStore) -> "Renewals":
        return per_process(store, "renewals", lambda: cls(store))

    def add(self, lease: Held) -> None:
        now, delay = monotonic(), renewal_delay(lease.length)
        with self._mutex:
            self._renew_at[lease], self._check_at[lease] = now + delay, now + _CHECK_EVERY
        heartbeat.after(min(delay, _CHECK_EVERY), self._beat)

    def remove(self, lease: Held) -> None:
        with self._mutex:
            self._renew_at.pop(lease, None)
            self._check_at.pop(lease, None)
            self._unanswered.discard(lease)

    def add_claim(self, fence: Fence, length: float) -> Held:
        """Start renewing a greenlet's claim, whose answer a blocked event loop could delay."""
        self.add(claimed := _Claimed(fence, length))
        return claimed

    def _beat(self) -> None:
        now = monotonic()
        with self._mutex:
            # Include the leases that are nearly due, or they would drift into one call each.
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

    def _renew(self, leases: list[Held], on_new_connection: bool) -> None:
        turns = self._store.storage.turns
        if on_new_connection:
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
                        # A lease skipped for being locked has less time left, so it is due sooner.
                        used = lease.length - left[lease.fence]
                        at = asked_at + renewal_delay(lease.length) - used
                        self._renew_at[lease] = max(at, self._renew_at[lease])
                        lease.saw_outage = used > renewal_delay(lease.length)
            self._drop_lost(batch, left)

    def _check(self, leases: list[Held]) -> None:
        try:
            left = self._store.storage.turns.time_left([lease.fence for lease in leases])
        except StoreUnavailable:
            return
        self._drop_lost(leases, left)

    def _drop_lost(self, leases: list[Held], left: dict[Fence, float]) -> None:
        for lease in leases:
            if isinstance(lease, Lease) and lease.fence not in left:
                self.remove(lease)
                lease.stop()


def _due(times: dict[Held, float], now: float, slack: Callable[[Held], float]) -> set[Held]:
    if not any(at <= now for at in times.values()):
        return set()
    return {lease for lease, at in times.items() if at - slack(lease) <= now}

"""A lock for a ``with`` block, on any store's lock methods."""

import random
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic

from chat_state.exceptions import LeaseLost, LockTimeout, StoreUnavailable
from chat_state.process.heartbeat import heartbeat
from chat_state.process.threads import Pool, per_process
from chat_state.process.waiting import caller, run_on_loop, sleep_unless_cancelled
from chat_state.stores.arguments import MAX_SECONDS
from chat_state.stores.ids import new_owner
from chat_state.stores.primitives import Primitives


def renewal_delay(ttl: float) -> float:
    """The time between renewals. A third of the TTL leaves room to retry through a short outage."""
    return ttl / 3


def retry_delay(ttl: float) -> float:
    """How long until a renewal that has not succeeded is tried again, even if still under way."""
    return min(ttl / 8, 1.0)


class RenewingLock:
    """Waits for a lock, has the heartbeat extend it, and releases it."""

    def __init__(self, store: Primitives, key: str, ttl: float, wait: float) -> None:
        self._store, self._key, self._ttl, self._wait = store, key, ttl, wait
        self._owner, self._is_held = new_owner(), False
        self._renewals: list[Future[None]] = []

    def __enter__(self) -> None:
        self._acquire()

    async def __aenter__(self) -> None:
        await run_on_loop(self._acquire)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._release(quietly=kind is not None)

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await run_on_loop(self._release, quietly=kind is not None)

    def _acquire(self) -> None:
        deadline, pause = monotonic() + self._wait, 0.002
        while not self._try():
            left = deadline - monotonic()
            if left <= 0:
                raise LockTimeout(f"The lock {self._key!r} was still held after {self._wait:g} s.")
            sleep_unless_cancelled(min(left, random.uniform(pause / 2, pause)))
            pause = min(pause * 2, 0.05)
        if caller().cancellation:
            self._release(quietly=True)

    def _try(self) -> bool:
        renews = self._store.can_renew()
        ttl = self._ttl if renews else MAX_SECONDS
        acquired = self._store.acquire_lock(self._key, owner=self._owner, ttl=ttl)
        if acquired and renews:
            self._is_held = True
            heartbeat.after(renewal_delay(ttl), self._beat)
        return acquired

    def _beat(self) -> None:
        if not self._is_held:
            return
        heartbeat.after(retry_delay(self._ttl), self._beat)
        self._renewals = [renewal for renewal in self._renewals if not renewal.done()]
        if len(self._renewals) < 2:  # A second renewal, in case the first one's connection hangs.
            pool = per_process(self._store, "locks", lambda: Pool("locks", 8, renews=True))
            self._renewals.append(pool.submit(self._renew))

    def _renew(self) -> None:
        with suppress(StoreUnavailable):
            extended = self._store.extend_lock(self._key, owner=self._owner, ttl=self._ttl)
            heartbeat.cancel(self._beat)
            if extended and self._is_held:
                heartbeat.after(renewal_delay(self._ttl), self._beat)

    def _release(self, *, quietly: bool) -> None:
        self._is_held = False
        heartbeat.cancel(self._beat)
        if not self._store.release_lock(self._key, owner=self._owner) and not quietly:
            raise LeaseLost(
                f"The lock {self._key!r} expired or was taken inside the block, "
                "so someone else may have run at the same time."
            )

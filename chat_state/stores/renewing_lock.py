"""A lock for a ``with`` block, on any store's lock methods."""

import random
from time import monotonic

from chat_state.exceptions import LeaseLost, LockTimeout, StoreUnavailable
from chat_state.process.callers import Caller, run_blocking, run_on_loop
from chat_state.process.heartbeat import heartbeat
from chat_state.stores.arguments import MAX_SECONDS
from chat_state.stores.ids import new_owner
from chat_state.stores.primitives import Primitives


def renewal_delay(ttl: float, *, failed: bool = False) -> float:
    """A third of the TTL leaves room to try again, often, through a short outage."""
    return min(ttl / 10, 1.0) if failed else ttl / 3


class RenewingLock:
    """Waits for a lock, has the heartbeat extend it, and releases it."""

    def __init__(self, store: Primitives, key: str, ttl: float, wait: float) -> None:
        self._store, self._key, self._ttl, self._wait = store, key, ttl, wait
        self._owner = new_owner()

    def __enter__(self) -> None:
        run_blocking(self._acquire)

    async def __aenter__(self) -> None:
        await run_on_loop(self._acquire)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._release(quietly=kind is not None)

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await run_on_loop(lambda caller: caller.store(self._release, quietly=kind is not None))

    async def _acquire(self, caller: Caller) -> None:
        deadline, pause = monotonic() + self._wait, 0.002
        while not await caller.store(self._try):
            left = deadline - monotonic()
            if left <= 0:
                raise LockTimeout(f"The lock {self._key!r} was still held after {self._wait:g} s.")
            await caller.sleep(min(left, random.uniform(pause / 2, pause)))
            pause = min(pause * 2, 0.05)
        if caller.cancellation:
            await caller.store(self._release, quietly=True)

    def _try(self) -> bool:
        renews = self._store.can_renew()
        ttl = self._ttl if renews else MAX_SECONDS
        acquired = self._store.acquire_lock(self._key, owner=self._owner, ttl=ttl)
        if acquired and renews:
            heartbeat.start(self._renew, renewal_delay(ttl))
        return acquired

    def _renew(self) -> float | None:
        try:
            held = self._store.extend_lock(self._key, owner=self._owner, ttl=self._ttl)
        except StoreUnavailable:
            return renewal_delay(self._ttl, failed=True)
        return renewal_delay(self._ttl) if held else None

    def _release(self, *, quietly: bool) -> None:
        heartbeat.stop(self._renew)
        if not self._store.release_lock(self._key, owner=self._owner) and not quietly:
            raise LeaseLost(
                f"The lock {self._key!r} expired or was taken inside the block, "
                "so someone else may have run at the same time."
            )

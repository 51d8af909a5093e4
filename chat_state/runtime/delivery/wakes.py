"""The queue of wakes for a process's background workers, shared fairly among tenants."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from chat_state.internals import setting
from chat_state.process.forks import ResetOnFork
from chat_state.process.threads import background_pool
from chat_state.stores.records import Conversation

_MAX_TURNS = 1000
# Past this, a backlog is kept in the store alone, where any process finds it.
_MAX_QUEUED = 1000

_OVERDUE, _FRESH = 0, 1


class Wake(NamedTuple):
    conversation: Conversation
    turn_id: str
    tenant_ref: str


class Wakes(ResetOnFork):
    """Queues wakes, and gives each free worker to the tenant that has the fewest workers.

    Each worker needs a thread to begin with.
    """

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._ranks: dict[tuple[int, int], dict[str, list[Wake]]] = {}
        """Each tenant's queues, by how many workers it has, and then the overdue first."""
        self._queued, self._conversations = set[Wake](), Counter[str]()
        self._running = Counter[str]()
        """Workers by tenant, including handlers that were stopped but have not returned."""
        self._workers = self._threads = 0

    # Waiting

    def put(self, wake: Wake, *, is_overdue: bool = False) -> bool:
        """Queue a wake, and say whether it was queued.

        Among tenants with equally many workers, an overdue wake goes first.
        """
        tenant = wake.tenant_ref
        with self._changed:
            rank = self._running[tenant], _OVERDUE if is_overdue else _FRESH
            is_known = (
                self._conversations[wake.conversation.id] if is_overdue else wake in self._queued
            )
            has_queue = tenant in self._ranks.get(rank, ())
            room = _MAX_QUEUED * (1 if has_queue else 2) + _MAX_QUEUED * is_overdue
            if is_known or len(self._queued) >= room:
                return False
            self._queued.add(wake)
            self._conversations[wake.conversation.id] += 1
            self._ranks.setdefault(rank, {}).setdefault(tenant, []).append(wake)
            self._changed.notify()
        return True

    def take(self) -> Wake:
        """Wait for a wake and a free worker, and return the wake.

        The caller must then ``leave`` for the wake's tenant.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._queued and self._has_free_worker())
            tenant, queue = next(iter(self._ranks[min(self._ranks)].items()))
            wake = queue.pop(0)
            self.enter(tenant, in_thread=True)
            self._queued.remove(wake)
            _count_down(self._conversations, wake.conversation.id)
            return wake

    def _move(self, tenant: str, before: int) -> None:
        """Move a tenant whose number of workers has changed to the back of its new rank."""
        for kind in (_OVERDUE, _FRESH):
            if tenant in (queues := self._ranks.get((before, kind), {})):
                if queue := queues.pop(tenant):
                    self._ranks.setdefault((self._running[tenant], kind), {})[tenant] = queue
                if not queues:
                    del self._ranks[before, kind]

    @property
    def waiting(self) -> int:
        return len(self._queued)

    def served_tenants(self) -> list[str]:
        """The tenants that have workers and wait for more, those with the most workers first."""
        with self._changed:
            served = sorted((rank for rank in self._ranks if rank[0]), reverse=True)
            return [*dict.fromkeys(tenant for rank in served for tenant in self._ranks[rank])]

    # Running

    def enter(self, tenant_ref: str, *, in_thread: bool) -> None:
        with self._changed:
            self._running[tenant_ref] += 1
            self._move(tenant_ref, self._running[tenant_ref] - 1)
            self._workers += 1
            self._threads += in_thread

    def leave(self, tenant_ref: str, *, in_thread: bool) -> None:
        with self._changed:
            _count_down(self._running, tenant_ref)
            self._move(tenant_ref, self._running[tenant_ref] + 1)
            self._workers -= 1
            self._threads -= in_thread
            if self._queued:
                self._changed.notify()

    @contextmanager
    def reserving_worker(self, *, in_thread: bool) -> Iterator[bool]:
        """Yield whether a turn may start at once, with no wake.

        If so, a worker is reserved for it until the block ends.
        """
        with self._changed:
            if has_room := not self._queued and self._has_free_worker():
                self.enter("", in_thread=in_thread)
        try:
            yield has_room
        finally:
            if has_room:
                self.leave("", in_thread=in_thread)

    def _has_free_worker(self) -> bool:
        most = setting("CHAT_STATE_MAX_TURNS", _MAX_TURNS)
        return self._threads < background_pool.limit and self._workers < most

    @property
    def load(self) -> int:
        """Zero if nothing runs in the background of this process, or waits to."""
        return len(self._queued) + self._workers + background_pool.load


def _count_down(counts: Counter[str], key: str) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


wakes = Wakes()

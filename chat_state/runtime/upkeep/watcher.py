"""Looks for due turns each second, and runs the sweeps, for background delivery and ``--watch``."""

from collections import defaultdict
from contextlib import suppress
from functools import partial
from time import monotonic

from chat_state.exceptions import LockTimeout, StoreUnavailable
from chat_state.log import logger
from chat_state.process.forks import ResetOnFork
from chat_state.process.heartbeat import heartbeat
from chat_state.process.testing import current_test, in_isolated_test
from chat_state.process.threads import Pool, per_process
from chat_state.runtime.delivery.wakes import Wake, wakes
from chat_state.runtime.engine import lines, recovery, relay, workers
from chat_state.runtime.engine.shutdown import shutdown
from chat_state.runtime.setup import Setup
from chat_state.runtime.upkeep import sweeps
from chat_state.stores import StateStore

_EVERY = 1.0
# While more is due than the pool has room for.
_EVERY_WHEN_BEHIND = 0.05
_AT_ONCE = 256
# Each is a parameter of the statement.
_MOST_LEFT_OUT = 200
# While no turn waits in any line, and the outbox is empty.
_LINES_EVERY = 5.0
_CHORES_EVERY = 60.0
_SWEEP_EVERY = 3600.0


class Watcher(ResetOnFork):
    """It needs no thread of its own: the heartbeat hands each look to the store's own pool."""

    def _reset(self) -> None:
        self._started_in: object = None

    def start(self, **kwargs: object) -> None:
        """Watch the channels whose turns run in this process's pool, unless that is being done."""
        is_watching = self._started_in is current_test()
        if not is_watching and (setups := workers.in_pool()) and not in_isolated_test():
            self._started_in = current_test()
            workers.start(setups[0])
            shutdown.listen(self)
            heartbeat.after(0, self._beat)

    def _beat(self) -> None:
        setups = workers.in_pool()
        # Once the test that started us has ended, its database may go.
        if not setups or shutdown.has_begun or self._started_in is not current_test():
            self._started_in = None
            return
        heartbeat.after(_EVERY, self._beat)
        by_store: defaultdict[StateStore, list[Setup]] = defaultdict(list)
        for setup in setups:
            by_store[setup.store].append(setup)
        for store, its_own in by_store.items():
            per_process(store, "watch", partial(_Watch, store)).look_soon(its_own)


class _Watch:
    def __init__(self, store: StateStore) -> None:
        self._store, self._setups = store, list[Setup]()
        self._looks, self._sweeps = Pool("watch", 1), Pool("sweep", 1)
        self._due_at = self._lines_at = self._chores_at = 0.0
        """When to read the due turns, tend the lines, and do the chores."""
        self._is_away = self._is_behind = False

    def look_soon(self, setups: list[Setup] | None = None) -> None:
        self._setups = setups or self._setups
        if not self._looks.load:
            self._looks.start(self._look_despite_outages)

    def _look_despite_outages(self) -> None:
        try:
            self._look()
            self._is_away = False
        except StoreUnavailable as error:
            if not self._is_away:
                logger.warning("Due turns cannot be looked for: %s", error)
            self._is_away = True

    def _look(self) -> None:
        now = monotonic()
        if now > self._lines_at:
            relayed = relay.catch_up(self._setups, _AT_ONCE)
            found = lines.tend(self._setups) or relayed
            self._lines_at = now + (_EVERY * 0.9 if found else _LINES_EVERY)
        if now > self._due_at or wakes.waiting < _AT_ONCE / 4:
            self._queue_due_turns()
        if self._is_behind and not shutdown.has_begun:
            heartbeat.after(_EVERY_WHEN_BEHIND, self.look_soon)
        if monotonic() > self._chores_at:
            self._chores_at = monotonic() + _CHORES_EVERY
            self._store.storage.jobs.mark(recovery.JOB)
            if not self._sweeps.load and self._needs_sweep():
                self._sweeps.start(self._sweep)

    def _queue_due_turns(self) -> None:
        """The oldest, and then the oldest of other tenants, whom a backlog would else hide."""
        self._due_at = monotonic() + _EVERY / 2
        self._is_behind = len(self._queue_page(without=[])) == _AT_ONCE
        if self._is_behind and (served := wakes.served_tenants()[:_MOST_LEFT_OUT]):
            were_new = self._queue_page(without=served)
            if len(were_new) == _AT_ONCE and any(were_new):
                self._due_at = 0  # Their backlog may hide yet another tenant.

    def _queue_page(self, without: list[str]) -> list[bool]:
        """For each due conversation, whether it was newly queued."""
        # Asking each channel for its turns converts its old records, if it has any.
        [turns, *_] = [setup.turns for setup in self._setups]
        due = turns.due_heads([setup.scope for setup in self._setups], _AT_ONCE, 0, without)
        return [
            wakes.put(Wake(head, "", tenant or head.id), is_overdue=True) for _, head, tenant in due
        ]

    def _needs_sweep(self) -> bool:
        last = self._store.storage.jobs.last_runs().get("cleanup_expired")
        return last is None or self._store.now() - last > _SWEEP_EVERY

    def _sweep(self) -> None:
        with suppress(LockTimeout, StoreUnavailable), self._store.lock("chat_state:sweep"):
            if self._needs_sweep():
                sweeps.sweep(self._store, "cleanup_expired")


watcher = Watcher()

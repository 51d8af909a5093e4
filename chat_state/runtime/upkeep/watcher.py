"""Looks for due turns each second, and runs the sweeps.

It covers background channels and those of ``resume_turns --watch``. In a process that serves
requests, it also covers inline and "tasks" channels, which is called automatic resume.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from time import monotonic

from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler

from chat_state.exceptions import LockTimeout, StoreUnavailable
from chat_state.internals import in_test_run
from chat_state.log import logger
from chat_state.process.forks import ResetOnFork
from chat_state.process.heartbeat import heartbeat
from chat_state.process.testing import current_test, in_isolated_test
from chat_state.process.threads import Pool, per_process
from chat_state.runtime.delivery.wakes import Wake, wakes
from chat_state.runtime.engine import recovery, relay, wait_queues, workers
from chat_state.runtime.engine.reservations import GRACE
from chat_state.runtime.engine.shutdown import shutdown
from chat_state.runtime.setup import Setup, all_setups
from chat_state.runtime.upkeep import sweeps
from chat_state.stores import StateStore
from chat_state.stores.records import Due

_EVERY = 1.0
# The interval while more turns are due than the pool has room for.
_EVERY_WHEN_BEHIND = 0.05
_AT_ONCE = 256
# The most tenants that a query leaves out. Each is a parameter of the statement.
_MOST_LEFT_OUT = 200
# How often the wait queues and the outbox are checked while they are all empty.
_WAIT_QUEUES_EVERY = 5.0
_CHORES_EVERY = 60.0
_SWEEP_EVERY = 3600.0


class Watcher(ResetOnFork):
    """Polls each watched store for due turns.

    It needs no thread of its own: the heartbeat hands each poll to the store's own pool.
    """

    def _reset(self) -> None:
        self._started_in: object = None
        self._serves_requests = False

    def on_request(self, sender: object, **kwargs: object) -> None:
        """Start watching when a request starts, and when it ends, as it may import a channel."""
        if not self._serves_requests:
            # The test client has handlers of its own, but a live server test uses the real ones.
            is_server = isinstance(sender, type) and issubclass(sender, WSGIHandler | ASGIHandler)
            self._serves_requests = is_server and not in_test_run()
        self.start()

    def start(self) -> None:
        """Watch this process's channels, unless that is being done."""
        is_watching = self._started_in is current_test()
        if not is_watching and self._watched() and not in_isolated_test():
            self._started_in = current_test()
            workers.start_answering()
            shutdown.listen(self)
            heartbeat.after(0, self._beat)

    def _watched(self) -> list[Setup]:
        setups = workers.in_pool()
        if self._serves_requests and getattr(settings, "CHAT_STATE_AUTO_RESUME", True):
            return setups + [each for each in all_setups() if each.delivery.needs_auto_resume]
        return setups

    def _beat(self) -> None:
        setups = self._watched()
        # Once the test that started us has ended, its database may go.
        if not setups or shutdown.has_begun or self._started_in is not current_test():
            self._started_in = None
            return
        heartbeat.after(_EVERY, self._beat)
        for store in {setup.store for setup in setups}:
            per_process(store, "watch", partial(_Watch, store, self._watched)).look_soon()


class _Watch:
    def __init__(self, store: StateStore, watched: Callable[[], list[Setup]]) -> None:
        self._store, self._watched, self._setups = store, watched, list[Setup]()
        self._looks, self._sweeps = Pool("watch", 1), Pool("sweep", 1)
        self._due_at = self._wait_queues_at = self._chores_at = 0.0
        """When next to read the due turns, wake parked turns, and do the chores."""
        self._is_away = self._is_behind = False
        self._marked: list[str] = []
        """The resume jobs that the last chores marked."""
        self._first_seen: dict[Due, float] = {}
        """Since when each due turn has been seen to wait for a task worker."""

    def look_soon(self) -> None:
        setups = [setup for setup in self._watched() if setup.store is self._store]
        if setups and not self._looks.load:
            self._setups = setups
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
        if now > self._wait_queues_at:
            relayed = relay.catch_up(self._setups, _AT_ONCE)
            found = wait_queues.wake_parked(self._setups) or relayed
            self._wait_queues_at = now + (_EVERY * 0.9 if found else _WAIT_QUEUES_EVERY)
        if now > self._due_at or wakes.waiting < _AT_ONCE / 4:
            self._queue_due_turns()
        if self._is_behind and not shutdown.has_begun:
            heartbeat.after(_EVERY_WHEN_BEHIND, self.look_soon)
        jobs = [recovery.job_of(setup) for setup in self._setups]
        if monotonic() > self._chores_at or jobs != self._marked:
            self._chores_at, self._marked = monotonic() + _CHORES_EVERY, jobs
            self._store.storage.jobs.mark(*jobs)
            if not self._sweeps.load and self._needs_sweep():
                self._sweeps.start(self._sweep)

    def _queue_due_turns(self) -> None:
        self._due_at = monotonic() + _EVERY / 2
        self._queue_at_once([setup for setup in self._setups if not _has_own_workers(setup)])
        self._queue_after_grace([setup for setup in self._setups if _has_own_workers(setup)])

    def _queue_at_once(self, setups: list[Setup]) -> None:
        """Queue wakes for the oldest due turns.

        Behind a backlog, also queue the oldest of other tenants, whom it would otherwise hide.
        """
        self._is_behind = len([*map(_queue, _due_page(setups))]) == _AT_ONCE
        if self._is_behind and (served := wakes.served_tenants()[:_MOST_LEFT_OUT]):
            were_new = [*map(_queue, _due_page(setups, without=served))]
            if len(were_new) == _AT_ONCE and any(were_new):
                self._due_at = 0  # Their backlog may hide yet another tenant.

    def _queue_after_grace(self, setups: list[Setup]) -> None:
        """Queue the turns that no task worker has taken.

        The grace counts from when we first saw the turn. Its due time will not do: behind a slow
        turn, that is long past by the time a task is enqueued for it.
        """
        now = monotonic()
        self._first_seen = {due: self._first_seen.get(due, now) for due in _due_page(setups)}
        for due, seen_at in self._first_seen.items():
            if now - seen_at >= GRACE:
                _queue(due)

    def _needs_sweep(self) -> bool:
        last = self._store.storage.jobs.last_runs("cleanup_expired").get("cleanup_expired")
        return last is None or self._store.now() - last > _SWEEP_EVERY

    def _sweep(self) -> None:
        with suppress(LockTimeout, StoreUnavailable), self._store.lock("chat_state:sweep"):
            if self._needs_sweep():
                sweeps.sweep(self._store, "cleanup_expired")


def _has_own_workers(setup: Setup) -> bool:
    return not (setup.delivery.runs_in_pool or setup.delivery.runs_in_caller())


def _due_page(setups: list[Setup], without: Collection[str] = ()) -> list[Due]:
    """The oldest due conversations of these channels of one store, but for these tenants'."""
    if not setups:
        return []
    # Asking each channel for its turns converts its old records, if it has any.
    [turns, *_] = [setup.turns for setup in setups]
    return turns.due_heads([setup.scope for setup in setups], _AT_ONCE, 0, without)


def _queue(due: Due) -> bool:
    """Queue a wake for the conversation, and say whether it had none."""
    _, conversation, tenant = due
    return wakes.put(Wake(conversation, "", tenant or conversation.id), is_overdue=True)


watcher = Watcher()

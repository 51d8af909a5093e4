"""Looks for due turns each second, and runs the sweeps, for background delivery and ``--watch``."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic

from chat_state.exceptions import LockTimeout, StoreUnavailable
from chat_state.internals import database_guard
from chat_state.process.heartbeat import heartbeat
from chat_state.process.shutdown import shutdown
from chat_state.process.testing import in_isolated_test
from chat_state.process.threads import Pool, background_pool, one_for
from chat_state.runtime import sweeps
from chat_state.runtime.delivery.background import BackgroundDelivery
from chat_state.runtime.setup import Setup, all_setups
from chat_state.runtime.turns import recovery
from chat_state.stores import StateStore
from chat_state.stores.records import Conversation, Scope

logger = logging.getLogger("chat_state")

_EVERY = 1.0
# While more is due than the pool has room for.
_EVERY_WHEN_BEHIND = 0.05
_CHORES_EVERY = 60.0
_SWEEP_EVERY = 3600.0


class Watcher:
    """It needs no thread of its own: the heartbeat hands each look to the store's own pool."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._chosen: Callable[[], list[Setup]] = _in_the_background
        self._guard: object = None

    def start(self, **kwargs: object) -> None:
        """Watch the channels that have background delivery, unless that is being done."""
        if self._guard is not database_guard() and self._chosen() and not in_isolated_test():
            self._guard = database_guard()
            heartbeat.after(0, self._beat)

    def take_over(self, setups: list[Setup]) -> None:
        """Watch these channels, and run their turns in this process, whatever their delivery."""
        self._chosen = partial(list, [_run_here(setup) for setup in setups])
        self.start()

    def _beat(self) -> None:
        setups = self._chosen()
        # Another guard means that the test which started us has ended, and its database may go.
        if not setups or shutdown.has_begun or self._guard is not database_guard():
            self._guard = None
            return
        heartbeat.after(_EVERY, self._beat)
        by_store: defaultdict[StateStore, list[Setup]] = defaultdict(list)
        for setup in setups:
            by_store[setup.store].append(setup)
        for store, its_own in by_store.items():
            one_for(store, "watch", partial(_Watch, store)).look_soon(its_own)


class _Watch:
    def __init__(self, store: StateStore) -> None:
        self._store, self._setups = store, list[Setup]()
        self._looks, self._sweeps = Pool("watch", 1), Pool("sweep", 1)
        self._looked_at, self._chores_at, self._is_away = 0.0, 0.0, False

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
        by_scope = {setup.scope: setup for setup in self._setups}
        room = 2 * background_pool.limit - background_pool.load
        # A stream of new events can keep the pool full, and must not starve what only we find.
        if room <= 0 and monotonic() > self._looked_at + _EVERY:
            room = background_pool.limit
        due = self._due(list(by_scope), room) if room > 0 else []
        for conversation in due:
            by_scope[conversation.in_scope].delivery.wake_overdue(conversation)
        if len(due) >= room and not shutdown.has_begun:
            heartbeat.after(_EVERY_WHEN_BEHIND, self.look_soon)
        if monotonic() > self._chores_at:
            self._chores_at = monotonic() + _CHORES_EVERY
            self._store.storage.jobs.mark(recovery.JOB)
            if not self._sweeps.load and self._needs_sweep():
                self._sweeps.start(self._sweep)

    def _due(self, scopes: list[Scope], limit: int) -> list[Conversation]:
        self._looked_at = monotonic()
        return self._store.storage.turns.due(scopes, limit)

    def _needs_sweep(self) -> bool:
        last = self._store.storage.jobs.last_runs().get("cleanup_expired")
        return last is None or self._store.now() - last > _SWEEP_EVERY

    def _sweep(self) -> None:
        with suppress(LockTimeout, StoreUnavailable), self._store.lock("chat_state:sweep"):
            if self._needs_sweep():
                sweeps.sweep(self._store, "cleanup_expired")


def _in_the_background() -> list[Setup]:
    return [setup for setup in all_setups() if setup.delivery.is_watched]


def _run_here(setup: Setup) -> Setup:
    here = replace(
        setup, delivery=BackgroundDelivery(setup.rules, lambda *wake: recovery.answer(here, *wake))
    )
    return here


watcher = Watcher()

"""Finds the turn that kills its workers, among those that only shared a process with it.

A turn that has lost two workers is a suspect. Suspects are split into a few groups, and a process
runs one group at a time. Each further death splits the victims anew, so a killer soon has no other
suspect beside it. A death counts against a suspect only if no other suspect was running.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from chat_state.process.forks import ResetOnFork
from chat_state.runtime.effects.lease import Lease
from chat_state.runtime.engine import transitions
from chat_state.runtime.engine.transitions import FULL_BLAME
from chat_state.runtime.setup import Setup
from chat_state.stores.ids import digest
from chat_state.stores.records import Change, Snapshot, Turn

GROUPS = 4
# Once can be bad luck, such as a deploy.
_DEATHS_OF_A_SUSPECT = 2

Admit = Callable[[Turn], bool]


def is_suspect(turn: Turn) -> bool:
    return turn.deaths >= _DEATHS_OF_A_SUSPECT


def group_of(turn: Turn) -> int:
    return int(digest(turn.id, str(turn.deaths))[:8], 16) % GROUPS


class Suspects(ResetOnFork):
    """Knows which turns run in this process, and which of them are suspects."""

    def _reset(self) -> None:
        self._mutex = threading.Lock()
        self._running = set[Lease]()
        self._groups: dict[object, int] = {}
        """By the lease of each running suspect, and by a token for each claim under way."""
        self._stakes: dict[Lease, tuple[Setup, int]] = {}
        """The highest ``blame_if_killed`` that the store may have for each of these."""

    def is_any_running(self) -> bool:
        return bool(self._groups)

    @contextmanager
    def claiming(self) -> Iterator[Admit]:
        """Gives the test of whether a suspect may start. ``add`` its lease within the block."""
        try:
            yield partial(self._admit, token := object())
        finally:
            self._groups.pop(token, None)

    def _admit(self, token: object, turn: Turn) -> bool:
        with self._mutex:
            self._groups.pop(token, None)
            if is_admitted := {*self._groups.copy().values()} <= {group_of(turn)}:
                self._groups[token] = group_of(turn)
            return is_admitted

    def add(self, lease: Lease) -> None:
        self._running.add(lease)
        if is_suspect(lease.turn):
            self._groups[lease] = group_of(lease.turn)

    def remove(self, lease: Lease) -> None:
        self._running.discard(lease)
        self._groups.pop(lease, None)
        self._stakes.pop(lease, None)

    def record_blame_if_killed(self, setup: Setup, starting: Lease) -> None:
        """Before a turn starts: store what a death would now say of each suspect here."""
        if is_suspect(starting.turn):
            self._stakes[starting] = setup, FULL_BLAME
        for lease, (its_setup, stored) in self._stakes.copy().items():
            if lease is starting or stored > self._stake():
                decide, turn = partial(self._decide, its_setup, lease.turn.owner), lease.turn
                stake = starting.call(
                    partial(its_setup.turns.transact, turn.conversation, decide, turn.id)
                )
                if lease in self._stakes:
                    self._stakes[lease] = its_setup, stake

    def _stake(self) -> int:
        """All of the blame if no other turn is running, and 1 if no other suspect is."""
        if len(self._running) == 1:
            return FULL_BLAME
        return int(sum(key in self._running for key in self._groups.copy()) == 1)

    def _decide(self, setup: Setup, owner: str, snapshot: Snapshot) -> tuple[int, Change | None]:
        """It writes even the same stake, so that a rival who counted fewer turns must recount."""
        if not (turn := snapshot.turn) or turn.owner != owner:
            return 0, None
        stake = self._stake()
        return stake, transitions.stake_blame(snapshot, setup.rules, turn, stake)


suspects = Suspects()

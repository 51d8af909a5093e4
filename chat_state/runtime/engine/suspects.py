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
# A single death can be bad luck, such as a deploy.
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
        """The group of each running suspect, by lease, and of each claim under way, by token."""
        self._stored_blame: dict[Lease, tuple[Setup, int]] = {}
        """The highest ``blame_if_killed`` that the store may have for each running suspect."""

    def is_any_running(self) -> bool:
        return bool(self._groups)

    @contextmanager
    def claiming(self) -> Iterator[Admit]:
        """Yield a function that says whether a suspect may start.

        Call ``add`` with the claimed turn's lease before the block ends.
        """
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
        self._stored_blame.pop(lease, None)

    def record_blame_if_killed(self, setup: Setup, starting: Lease) -> None:
        """Before a turn starts, store the blame that each suspect here would get for a crash."""
        if is_suspect(starting.turn):
            self._stored_blame[starting] = setup, FULL_BLAME
        for lease, (its_setup, stored) in self._stored_blame.copy().items():
            if lease is starting or stored > self._blame_if_killed():
                decide, turn = partial(self._decide, its_setup, lease.turn.owner), lease.turn
                blame = starting.call(
                    partial(its_setup.turns.transact, turn.conversation, decide, turn.id)
                )
                if lease in self._stored_blame:
                    self._stored_blame[lease] = its_setup, blame

    def _blame_if_killed(self) -> int:
        """The blame for a crash: full if one turn is running, 1 if one suspect is, else 0."""
        if len(self._running) == 1:
            return FULL_BLAME
        return int(sum(key in self._running for key in self._groups.copy()) == 1)

    def _decide(self, setup: Setup, owner: str, snapshot: Snapshot) -> tuple[int, Change | None]:
        """Return the turn's blame for a crash, and the change that stores it.

        An unchanged value is written too, so that a rival who counted fewer turns must recount.
        """
        if not (turn := snapshot.turn) or turn.owner != owner:
            return 0, None
        blame = self._blame_if_killed()
        return blame, transitions.set_blame_if_killed(snapshot, setup.rules, turn, blame)


suspects = Suspects()

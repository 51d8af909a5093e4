"""Converts a store, and then each channel in it, once."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from time import monotonic

from chat_state.exceptions import StoreUnavailable
from chat_state.process.threads import per_process
from chat_state.process.transactions import callers_connections
from chat_state.process.waiting import Mutex
from chat_state.stores.backend import Backend
from chat_state.stores.chat.jobs import JobStorage
from chat_state.stores.records import Scope
from chat_state.stores.upgrade.hidden_records import HiddenRecords

Move = Callable[[Scope | None], Iterator[None]]
"""Moves a backend's own old layout: what belongs to the whole store, or else to one channel.

It yields after each batch. It can be stopped at any point, and can run beside itself.
"""

# Enough to find that a new store is empty, and short enough for a webhook to answer.
PATIENCE = 2.0


class Conversion:
    def __init__(self, backend: Backend, jobs: JobStorage, move: Move) -> None:
        self._backend, self._jobs, self._move = backend, jobs, move
        self._done: set[Scope | None] = set()

    def complete(self, *scopes: Scope) -> None:
        """Call this before these channels' records are used. It raises if that would take long."""
        if self._done.issuperset((None, *scopes)):
            return
        # One that is in a transaction must not wait for another, who may be waiting for that.
        is_free = not any(each.in_atomic_block for each in callers_connections())
        deadline = monotonic() + PATIENCE
        with per_process(self, "mutex", Mutex) if is_free else nullcontext():
            self._complete(scopes, deadline)

    def _complete(self, scopes: Iterable[Scope], deadline: float) -> None:
        for scope in (None, *scopes):
            for _ in () if scope in self._done else self._batches(scope, "format 4"):
                if monotonic() > deadline:
                    raise StoreUnavailable(
                        "The store's records have yet to be converted for this release. "
                        "Run `python manage.py migrate`."
                    )
            self._done.add(scope)

    def complete_all(self, scopes: Iterable[Scope]) -> None:
        """The same, however long it takes, and with what a missing key has held up before."""
        for scope in (None, *scopes):
            sum(1 for _ in self._batches(scope, "format 4 whole"))
            self._done.add(scope)

    def _batches(self, scope: Scope | None, unless: str) -> Iterator[None]:
        if scope is None:
            yield from self._move(None)
        elif not self._jobs.last_runs(f"{unless} {scope.id}", to_write=True):
            yield from self._move(scope)
            yield from (hidden := HiddenRecords(self._backend, scope, self._move)).convert()
            marks = ["format 4", "format 4 whole"] if hidden.is_complete else ["format 4"]
            self._jobs.mark(*(f"{mark} {scope.id}" for mark in marks))

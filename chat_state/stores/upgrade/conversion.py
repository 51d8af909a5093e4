"""Converts a store, and then each channel in it, once."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic

from chat_state.exceptions import StoreUnavailable
from chat_state.process.threads import per_process
from chat_state.process.transactions import callers_connections
from chat_state.process.waiting import Mutex
from chat_state.stores.backend import Backend
from chat_state.stores.chat.jobs import JobStorage
from chat_state.stores.records import Scope
from chat_state.stores.upgrade.format_3 import Format3Converter

Move = Callable[[Scope | None], Iterator[None]]
"""Moves a backend's own old layout: what belongs to the whole store, or else to one channel.

The move yields after each batch. It can be stopped at any point, and two can run at once.
"""

# Enough to find that a new store is empty, and short enough for a webhook to answer.
PATIENCE = 2.0
# The marks of a converted channel. It gets the second if none of its content lacked a key.
_CONVERTED, _ALL_READ = "format 4", "format 4 whole"
_Begun = dict[Scope | None, Iterator[None]]


class Conversion:
    def __init__(self, backend: Backend, jobs: JobStorage, move: Move) -> None:
        self._backend, self._jobs, self._move = backend, jobs, move
        self._done: set[Scope | None] = set()

    def complete(self, *scopes: Scope, may_take_long: bool = False) -> None:
        """Convert the store and these channels, if need be. Call this before using their records.

        Unless ``may_take_long``, raises ``StoreUnavailable`` after ``PATIENCE`` seconds. The next
        call goes on from there.
        """
        if self._done.issuperset((None, *scopes)):
            return
        deadline = math.inf if may_take_long else monotonic() + PATIENCE
        # A caller in a transaction skips the mutex, whose holder may be waiting for that commit.
        if any(each.in_atomic_block for each in callers_connections()):
            self._complete(scopes, deadline, {})
            return
        with per_process(self, "mutex", Mutex):
            self._complete(scopes, deadline, per_process(self, "begun", dict))

    def _complete(self, scopes: Iterable[Scope], deadline: float, begun: _Begun) -> None:
        for scope in (each for each in (None, *scopes) if each not in self._done):
            for _ in (batches := begun.pop(scope, None) or self._batches(scope, _CONVERTED)):
                if monotonic() > deadline:
                    begun[scope] = batches
                    raise StoreUnavailable(
                        "The store's records have yet to be converted for this release. Run "
                        "`python manage.py migrate`, with the channel defined in a bots.py."
                    )
            self._done.add(scope)

    def complete_all(self, scopes: Sequence[Scope]) -> bool:
        """Like ``complete`` with no time limit, and retries content that a missing key held up.

        False if there is still content that no key opens.
        """
        for scope in (None, *scopes):
            sum(1 for _ in self._batches(scope, _ALL_READ))
            self._done.add(scope)
        return all(self._jobs.last_runs(f"{_ALL_READ} {scope.id}") for scope in scopes)

    def _batches(self, scope: Scope | None, done_mark: str) -> Iterator[None]:
        if scope is None:
            yield from self._move(None)
        elif not self._jobs.last_runs(f"{done_mark} {scope.id}", to_write=True):
            yield from self._move(scope)
            yield from (converter := Format3Converter(self._backend, scope, self._move)).convert()
            marks = [_CONVERTED, _ALL_READ] if converter.is_complete else [_CONVERTED]
            self._jobs.mark(*(f"{mark} {scope.id}" for mark in marks))

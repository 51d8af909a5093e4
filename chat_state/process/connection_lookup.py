"""Which connection objects ``django.db.connections`` gives: inside a turn, the turn's."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import ConnectionHandler

from chat_state.internals import running_loop
from chat_state.process.lending import new_connection
from chat_state.process.turn_connections import ByAlias, running_calls, running_turn

_callers_connections: ContextVar[ByAlias | None] = ContextVar(
    "chat_state_connections", default=None
)


class _Handler(ConnectionHandler):
    """Gives code inside a turn that turn's connections. Outside, it behaves as Django's own."""

    def __getitem__(self, alias: str) -> BaseDatabaseWrapper:
        if (turns := self._of_turn(alias)) is None:
            return super().__getitem__(alias)
        if alias not in turns:
            call = running_calls.get(threading.get_ident())
            owner = call.turn if call else running_turn.get()
            assert owner
            turns.setdefault(alias, new_connection(alias, owner))
        return turns[alias]

    def __setitem__(self, alias: str, connection: BaseDatabaseWrapper) -> None:
        if (turns := self._of_turn(alias)) is None:
            super().__setitem__(alias, connection)
        else:
            turns[alias] = connection

    def __delitem__(self, alias: str) -> None:
        if (turns := self._of_turn(alias)) is None:
            super().__delitem__(alias)
        else:
            del turns[alias]

    def all(self, initialized_only: bool = False) -> Sequence[BaseDatabaseWrapper]:
        turns = _visible() if initialized_only else None
        return super().all(initialized_only) if turns is None else [*turns.copy().values()]

    def _of_turn(self, alias: str) -> ByAlias | None:
        """The turn's connections, or None if Django's own handler should serve this alias.

        The store's own connections have aliases that are not in the settings.
        """
        return _visible() if alias in self.settings else None


def _visible() -> ByAlias | None:
    """The connections that this code sees in place of Django's own, if any.

    A coroutine can make no query, so it need not wait for the sole use of them.
    """
    if call := running_calls.get(threading.get_ident()):
        return call.hold()
    turn = running_turn.get()
    found = turn.by_alias if turn else _callers_connections.get()
    return found if found is not None and running_loop() else None


def install() -> None:
    connections.__class__ = _Handler


@contextmanager
def showing_connections_to_loop() -> Iterator[None]:
    """Let a coroutine that this thread is about to wait for see the thread's connections."""
    own = None if running_turn.get() else {each.alias: each for each in connections.all()}
    outer = _callers_connections.set(own)
    try:
        yield
    finally:
        _callers_connections.reset(outer)


# Our own code only looks for transactions, and must not wait for another call of the turn to do so.


def connections_in_use() -> Sequence[BaseDatabaseWrapper]:
    """This thread's connections, among them all whose transactions it is in."""
    if call := running_calls.get(threading.get_ident()):
        return [*call.in_use().copy().values()]
    return connections.all(initialized_only=True)


def connection_in_use(alias: str) -> BaseDatabaseWrapper:
    """The connection in use with this alias, or else the one that Django has for the thread."""
    call = running_calls.get(threading.get_ident())
    return (call and call.in_use().get(alias)) or ConnectionHandler.__getitem__(connections, alias)

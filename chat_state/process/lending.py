"""A Django connection object that has a server connection only while it needs one.

It takes and returns that through ``connect`` and ``close``, as under Django's own pool. So a
backend that keeps session state, such as django-tenants, sets it up again each time.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import FrameType
from typing import Any, Protocol, cast
from weakref import WeakSet

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.utils import load_backend

from chat_state.exceptions import LeaseLost
from chat_state.internals import calling_frame
from chat_state.process.server_connections import ServerConnections
from chat_state.process.threads import per_process

# The code whose statements leave nothing in a session that another turn could meet.
_STATELESS_SQL_MODULES = (
    "django.db.models.sql.compiler",
    "django.db.transaction",
    "django.db.backends.",
    "django.core.cache.backends.db",
    "chat_state.",
)
# These only pass a request for a cursor on, as do the wrappers that tracing libraries add.
_RELAYING_MODULES = (__name__, "django.utils.asyncio", "contextlib")
_RELAYING_FUNCTIONS = {"cursor", "_cursor", "chunked_cursor", "temporary_connection"}


class Borrower(Protocol):
    """The turn that owns a ``Lending`` connection object."""

    timeout: float
    """For how long the turn waits for a server connection."""

    by_alias: dict[str, BaseDatabaseWrapper]

    @property
    def parent(self) -> "Borrower | None":
        """The turn that has dispatched this one, and is waiting for it."""

    def is_stopped(self) -> bool: ...

    def hold_connections_if_in_turn(self) -> bool:
        """Get the sole use of the turn's connections. False if this thread is not the turn's."""

    def return_connections_soon(self) -> None:
        """Have one of the turn's threads call ``return_server_connection``."""


class Lending(BaseDatabaseWrapper):
    """A mixin for the project's database backend, which borrows server connections as needed."""

    owner: Borrower

    def __init__(self, *arguments: Any) -> None:
        self._servers: ServerConnections | None = None
        """The pool that its server connection came from, while it has one."""
        self._parameters: object = None
        self._is_pinned = self._is_connecting = False
        """A pinned object keeps its server connection.

        It is pinned once the turn's own code has had a cursor, and so may have left session state.
        """
        self._needs_reset = False
        """Whether the project's code may have left state that the turn itself does not keep."""
        self._open_cursors: WeakSet[CursorWrapper] = WeakSet()
        super().__init__(*arguments)

    @property
    def connection(self) -> Any:
        """The driver's connection. Tracing libraries read it too, so reading it pins nothing."""
        if self._driver is not None and self.in_atomic_block and not self._needs_reset:
            self._needs_reset = _is_users_code(calling_frame())
        return self._driver

    @connection.setter
    def connection(self, driver: Any) -> None:
        self._driver = driver

    # Taking

    def ensure_connection(self) -> None:
        self.owner.hold_connections_if_in_turn()
        super().ensure_connection()
        self._pin_if_asked_by_user()

    def connect(self) -> None:
        """Take a server connection.

        Receivers of ``connection_created`` pin nothing, since they run again for each query.
        """
        self._is_connecting = True
        try:
            super().connect()
        except BaseException:
            self.close()
            raise
        finally:
            self._is_connecting = False
        self._pin_if_asked_by_user()

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        servers = per_process(connections, self.alias, partial(ServerConnections, self.alias))
        self._parameters = conn_params | {"connect_timeout": None}
        connect = partial(super().get_new_connection, conn_params)
        was_stopped, callers = self.owner.is_stopped(), {*_callers_holding(self.owner, self.alias)}
        driver = servers.take(self._parameters, connect, self.owner.timeout, callers)
        if self.owner.is_stopped() and not was_stopped:
            servers.give_back(driver, self._parameters)
            raise LeaseLost("The turn was stopped while this query waited for a connection.")
        self._servers = servers
        return driver

    def get_autocommit(self) -> bool:
        """Answer from the settings while unconnected, as Django would connect only for this."""
        if self.connection is None and not self.in_atomic_block:
            return bool(self.settings_dict["AUTOCOMMIT"])
        return super().get_autocommit()

    def _pin_if_asked_by_user(self) -> None:
        if self._is_connecting:
            self._needs_reset = self._needs_reset or _is_users_code(calling_frame())
        elif not self._is_pinned:
            self._is_pinned = _is_users_code(calling_frame())

    def make_cursor(self, cursor: Any) -> CursorWrapper:
        return self._tracked(super().make_cursor(cursor))

    def make_debug_cursor(self, cursor: Any) -> Any:
        return self._tracked(super().make_debug_cursor(cursor))

    def _tracked(self, cursor: CursorWrapper) -> CursorWrapper:
        cursor.__class__ = _mixed(_Cursor, cast(type, type(cursor)))
        self._open_cursors.add(cursor)
        return cursor

    # Returning

    def set_autocommit(self, *arguments: Any, **options: Any) -> None:
        try:
            super().set_autocommit(*arguments, **options)
        finally:
            self.return_server_connection()

    def run_and_clear_commit_hooks(self) -> None:
        """Return the server connection first, since a hook can take long, or run another turn."""
        hooks = self.run_on_commit
        self.return_server_connection()
        self.run_on_commit = hooks
        super().run_and_clear_commit_hooks()

    def note_closed(self, cursor: CursorWrapper) -> None:
        """Forget a closed cursor, and return the server connection if nothing else needs it.

        The garbage collector can close an iterator's cursor, in any thread.
        """
        self._open_cursors.discard(cursor)
        if self._is_unused():
            if self.owner.hold_connections_if_in_turn():
                self.return_server_connection()
            else:
                self.owner.return_connections_soon()

    def return_server_connection(self) -> None:
        """Let other turns have the server connection, unless this one still needs it."""
        if self._is_unused():
            self.close()

    def _is_unused(self) -> bool:
        return self._is_at_rest() and not self._is_pinned

    def _is_at_rest(self) -> bool:
        is_in_use = self._is_connecting or self._open_cursors or self.in_atomic_block
        return bool(self._servers and self.autocommit and not is_in_use)

    def _close(self) -> None:
        # Only PostgreSQL's drivers tell of a statement that an interruption has left under way.
        is_busy = getattr(getattr(self.connection, "info", None), "transaction_status", 0)
        is_clean = self._is_at_rest() and not is_busy
        is_clean = is_clean and (not self.errors_occurred or self.is_usable())
        if self._is_pinned or self._needs_reset:
            is_clean = is_clean and self._reset_session()
        servers, self._servers = self._servers, None
        self._is_pinned = self._needs_reset = False
        self._open_cursors.clear()
        if servers and is_clean:
            servers.give_back(self.connection, self._parameters)
        elif servers:
            try:
                super()._close()  # type: ignore[misc]
            finally:
                servers.release()

    def _reset_session(self) -> bool:
        """Clear the server session's state, and say whether that could be done.

        Django sets the session up again when it next connects.
        """
        if self.vendor == "postgresql":
            with suppress(Error), self.wrap_database_errors, self.connection.cursor() as cursor:
                cursor.execute("DISCARD ALL")
                return True
        return False


class _Cursor(CursorWrapper):
    """A cursor that takes the sole use of its turn's connections whenever it is used.

    It can outlive the call that opened it, as an iterator's does.
    """

    db: Lending

    def __getattr__(self, name: str) -> Any:
        self.db.owner.hold_connections_if_in_turn()
        return super().__getattr__(name)

    def execute(self, *arguments: Any, **options: Any) -> Any:
        self.db.owner.hold_connections_if_in_turn()
        return super().execute(*arguments, **options)

    def close(self) -> None:
        try:
            self.cursor.close()
        finally:
            self.db.note_closed(self)


def _callers_holding(owner: Borrower, alias: str) -> Iterator[Borrower]:
    """The turns that are waiting for this one, and have a server connection meanwhile."""
    while owner.parent:
        owner = owner.parent
        if alias in owner.by_alias and owner.by_alias[alias].connection is not None:
            yield owner


def _is_users_code(frame: FrameType | None) -> bool:
    """Whether the call at this frame, past those that only relay it, is not the ORM's or ours."""
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module not in _RELAYING_MODULES and frame.f_code.co_name not in _RELAYING_FUNCTIONS:
            return not module.startswith(_STATELESS_SQL_MODULES) or module.endswith(".schema")
        frame = frame.f_back
    return True


@cache
def _mixed(ours: type, theirs: type) -> type:
    return type(theirs.__name__, (ours, theirs), {})


def new_connection(alias: str, owner: Borrower) -> BaseDatabaseWrapper:
    """Make a connection object for the turn, which any thread may use.

    SQLite has no server, so it borrows no server connection and has no limit.
    """
    settings = without_pool(connections.settings[alias])
    connection = _backend(settings["ENGINE"])(settings, alias)
    connection.owner = owner
    connection.inc_thread_sharing()
    return cast(BaseDatabaseWrapper, connection)


@cache
def _backend(engine: str) -> Callable[..., Any]:
    theirs = load_backend(engine).DatabaseWrapper
    return theirs if theirs.vendor == "sqlite" else _mixed(Lending, theirs)


def without_pool(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the database settings without Django's connection pool, which is for requests.

    Requests could fill it while they wait for us, or while we wait for them.
    """
    return settings | {"OPTIONS": {k: v for k, v in settings["OPTIONS"].items() if k != "pool"}}

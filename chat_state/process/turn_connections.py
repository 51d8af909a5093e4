"""Gives a turn Django connection objects of its own, in whichever thread its code runs.

Each piece of a user's sync code runs as a ``UserCall``. From its first look at
``django.db.connections`` until it returns, it has the sole use of its turn's objects.
"""

import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from inspect import isawaitable
from typing import Any, TypeVar

from asgiref.sync import iscoroutinefunction
from django.db import Error, OperationalError, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from chat_state.internals import (
    executor_of_waiting_thread,
    forget_waiting_thread,
    running_loop,
    send_sync_calls_to,
    thread_waiting_for_loop,
)
from chat_state.process.lending import Lending
from chat_state.process.threads import (
    InOrder,
    Pool,
    helper_pool,
    in_own_thread,
    sync_call_pool,
    wait_outside_pool,
)

T = TypeVar("T")
ByAlias = dict[str, BaseDatabaseWrapper]

# For a user's code that runs outside a turn, such as ``identify_user``, and so has no turn_timeout.
_WAIT_OUTSIDE_TURN = 60.0

running_turn: ContextVar["TurnConnections | None"] = ContextVar("chat_state_turn", default=None)
running_calls: dict[int | None, "UserCall"] = {}
"""The user calls under way, by the id of the thread that is making each."""


class TurnConnections:
    """One turn's Django connection objects.

    They are made on first use, and closed when the handler and all its calls have returned.
    """

    def __init__(self, timeout: float, is_stopped: Callable[[], bool] = bool) -> None:
        self.timeout, self.is_stopped = timeout, is_stopped
        self.by_alias: ByAlias = {}
        self.parent = running_turn.get()
        self.lock, self._mutex = threading.Lock(), threading.RLock()
        self._references, self._is_on_loop = 0, False
        self.is_in_transaction = False
        """Whether the last call has left a transaction open."""

    def connected(self) -> list[BaseDatabaseWrapper]:
        return [each for each in self.by_alias.copy().values() if each.connection is not None]

    def is_only_its_handler_running(self) -> bool:
        """Whether only an async handler runs, and no sync call that could be in a transaction."""
        return self._references == 1 and self._is_on_loop

    def hold_connections_if_in_turn(self) -> bool:
        call = running_calls.get(threading.get_ident())
        return bool(call and call.turn is self and call.hold() is not None)

    def return_connections_soon(self) -> None:
        helper_pool.start(partial(UserCall(self).run, self.hold_connections_if_in_turn))

    # The handler

    def given_to(self, handler: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the handler, so that it and all the code that it starts use these connections."""

        async def start(*arguments: Any) -> Any:
            return await self._await(handler(*arguments))

        def call(*arguments: Any) -> Any:
            self._bind_to_context()
            result = UserCall(self).run(partial(handler, *arguments))
            return self._await(result) if isawaitable(result) else result

        return start if iscoroutinefunction(handler) else call

    async def _await(self, work: Awaitable[T]) -> T:
        """Await ``work`` with these connections, and keep them open until it ends.

        This runs in the handler's own task, which a Stop cancels but does not wait for.
        """
        self._bind_to_context()
        self.retain()
        self._is_on_loop = True
        try:
            return await work
        finally:
            self._is_on_loop = False
            self.release()

    def _bind_to_context(self) -> None:
        """Bind these connections to the present context, which is the handler's alone."""
        running_turn.set(self)
        forget_waiting_thread()
        send_sync_calls_to(InOrder(lambda job: UserCall(self).start(sync_call_pool, job)))

    # Reference counting and closing

    def retain(self) -> None:
        with self._mutex:
            self._references += 1

    def release(self) -> None:
        with self._mutex:
            self._references -= 1
        if not self._references and self.connected():
            helper_pool.start(self._close) if running_loop() else self._close()

    def _close(self) -> None:
        with self.lock:
            for connection in self.connected():
                with suppress(Error):
                    connection.close()


class UserCall:
    """One call of a user's sync function."""

    def __init__(self, turn: TurnConnections, waiting_thread: Executor | None = None) -> None:
        """A ``waiting_thread`` is in ``async_to_sync`` further up, and has the connections."""
        self.turn, self._waiting_thread = turn, waiting_thread
        self.held: ByAlias | None = None
        self._let_go: Callable[[], object] = lambda: None
        turn.retain()

    @classmethod
    def in_context(cls) -> "UserCall":
        """Make a call that belongs to the running turn. Outside a turn, it gets new connections."""
        is_ours = thread_waiting_for_loop() is threading.current_thread()
        waiting_thread = None if is_ours else executor_of_waiting_thread()
        return cls(running_turn.get() or TurnConnections(_WAIT_OUTSIDE_TURN), waiting_thread)

    def start(self, pool: Pool, fn: Callable[[], T]) -> Future[T]:
        """Run ``fn`` as this call, in a thread of ``pool``.

        A call that others may be waiting for uses the helper pool, so it never queues behind them.
        """
        let_go_of_connections()  # This thread's own call may be in ``asyncio.run``.
        is_holder = any(isinstance(each, Lending) for each in self.turn.connected())
        must_not_queue = is_holder or self._waiting_thread
        future = (helper_pool if must_not_queue else pool).submit(partial(self.run, fn))
        future.add_done_callback(lambda future: self.turn.release() if future.cancelled() else None)
        return future

    def run(self, fn: Callable[[], T]) -> T:
        with self.running():
            return fn()

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.get_ident()
        outer, running_calls[thread] = running_calls.get(thread), self
        try:
            yield
        finally:
            try:
                self.let_go()
            finally:
                running_calls.update({thread: outer}) if outer else running_calls.pop(thread)
                self.turn.release()

    # Exclusive use of the turn's connections

    def hold(self) -> ByAlias:
        if self.held is None:
            self.held = self._use_waiting_threads_connections() or self._lock()
        return self.held

    def let_go(self) -> None:
        if self.held is not None:
            self._let_go()
            self.held = None

    def in_use(self) -> ByAlias:
        """The turn's connections if this call holds them or a transaction is open, else none.

        That avoids waiting for another call, whose transaction would not be this one's.
        """
        is_ours = self.held is not None or self.turn.is_in_transaction
        return self.hold() if is_ours else {}

    def _lock(self) -> ByAlias:
        turn = self.turn
        if not wait_outside_pool(turn.lock, turn.timeout):
            raise OperationalError(
                f"Another call of this turn has used its connections for {turn.timeout:g} s."
            )

        def unlock() -> None:
            try:
                own = turn.by_alias.copy().values()
                turn.is_in_transaction = any(each.in_atomic_block for each in own)
                for connection in own:
                    if isinstance(connection, Lending):
                        connection.return_server_connection()
            finally:
                turn.lock.release()

        self._let_go = unlock
        return turn.by_alias

    def _use_waiting_threads_connections(self) -> ByAlias | None:
        """Borrow the connections of the thread that is waiting in ``async_to_sync``.

        That thread makes the ``sync_to_async`` calls, so it is kept busy until they are returned.
        None if no thread is waiting, or if it has left since this call began, as after a Stop.
        """
        if not self._waiting_thread:
            return None
        lent, has_returned = Future[ByAlias](), threading.Event()

        def lend() -> None:
            try:
                own = {each.alias: each for each in connections.all()}
            except BaseException as error:
                lent.set_exception(error)
                return
            for connection in own.values():
                connection.inc_thread_sharing()
            lent.set_result(own)
            has_returned.wait()
            for connection in own.values():
                connection.dec_thread_sharing()

        try:
            self._waiting_thread.submit(lend)
        except RuntimeError:
            return None
        self._let_go = has_returned.set
        return lent.result()


def as_user_call() -> AbstractContextManager[None]:
    """A context for code that may use the ORM, which cleans up its connections afterwards.

    It acts only in a thread of ours, where nothing else would clean up.
    """
    is_cleaned_up = not in_own_thread() or threading.get_ident() in running_calls
    return nullcontext() if is_cleaned_up else UserCall.in_context().running()


def let_go_of_connections() -> None:
    """Give up the turn's connections, before this thread waits for another call of its turn."""
    if call := running_calls.get(threading.get_ident()):
        call.let_go()

"""An orderly end of the process: no new turn, a grace period, and the rest released at once.

SIGTERM is handled only while the process runs turns or looks for them. A handler in Python waits
for the main thread, so at other times it would keep a long query from being killed.
"""

import _thread
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from time import monotonic, sleep
from types import FrameType
from typing import Any

from django.conf import settings

from chat_state.internals import call_in_main_thread
from chat_state.process.forks import ResetOnFork
from chat_state.process.threads import helper_pool
from chat_state.runtime.delivery.wakes import wakes
from chat_state.runtime.engine.attempt import Attempt

# Under the 10 s after which Docker, the least patient of the usual supervisors, kills.
_GRACE = 8.0
_RELEASE_WAIT = 5.0
_HEAD_START = 0.5


class Shutdown(ResetOnFork):
    def __init__(self) -> None:
        self._before: Any = signal.SIG_DFL
        """The SIGTERM handler that ours has replaced."""
        super().__init__()

    def _reset(self) -> None:
        self.has_begun = self._is_over = self._update_is_due = False
        self._running: set[Attempt] = set()
        self._listeners: set[object] = set()
        self._finishing = threading.Lock()

    def _after_fork(self) -> None:
        super()._after_fork()
        self._update_handler()

    def add(self, attempt: Attempt, *, listen: bool) -> None:
        self._running.add(attempt)
        if listen:
            self.listen(attempt)

    def discard(self, attempt: Attempt) -> None:
        self._running.discard(attempt)
        self._stop_listening(attempt)

    # The signal

    def listen(self, reason: object) -> None:
        """Handle SIGTERM ahead of the existing handler, for as long as any reason is left."""
        self._listeners.add(reason)
        self._update_soon()

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.listen(reason := object())
        try:
            yield
        finally:
            self._stop_listening(reason)

    def _stop_listening(self, reason: object) -> None:
        self._listeners.discard(reason)
        self._update_soon()

    def _update_soon(self) -> None:
        """Have the main thread update the SIGTERM handler, which no other thread may do."""
        if threading.current_thread() is threading.main_thread():
            self._update_handler()
        elif not self._update_is_due:
            self._update_is_due = True
            call_in_main_thread(self._update_handler)

    def _update_handler(self) -> None:
        self._update_is_due, current = False, signal.getsignal(signal.SIGTERM)
        is_ours = current == self._on_sigterm
        if self._listeners and not is_ours and current not in (None, signal.SIG_IGN):
            self._before = signal.signal(signal.SIGTERM, self._on_sigterm)
        elif is_ours and not self._listeners and not self.has_begun:
            signal.signal(signal.SIGTERM, self._before)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self.has_begun = True
        if not self._is_over and any(map(self._is_ours_to_end, list(self._running))):
            # Not in this thread, which may be the one that runs a turn. ``Thread.start`` would
            # wait, which gevent does not allow in a signal's handler.
            _thread.start_new_thread(self._finish_and_signal_again, ())
        elif callable(self._before):
            self._before(number, frame)
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def _is_ours_to_end(self, attempt: Attempt) -> bool:
        """Whether our SIGTERM handler must end this attempt.

        A server or a worker that handles the signal itself waits for its own requests and tasks.
        """
        caller = attempt.waiting_caller
        return not (callable(self._before) and caller and not caller.has_left)

    def _finish_and_signal_again(self) -> None:
        self._finish(self._is_ours_to_end)
        if not self._is_over:
            self._is_over = True
            os.kill(os.getpid(), signal.SIGTERM)

    # The end

    def at_exit(self) -> None:
        # A script may end just after its dispatch, before the pool has claimed the turn.
        deadline = monotonic() + _HEAD_START
        while wakes.load and not self.has_begun and monotonic() < deadline:
            sleep(0.01)
        self.has_begun = True
        self._finish(lambda attempt: True)

    def _finish(self, ends_here: Callable[[Attempt], bool]) -> None:
        """Give the turns that ``ends_here`` selects the grace period, and then release the rest.

        A second signal, or the exit, waits here until the first signal's turns are released.
        """
        grace: Any = getattr(settings, "CHAT_STATE_SHUTDOWN_GRACE", _GRACE)
        deadline = monotonic() + (grace.total_seconds() if isinstance(grace, timedelta) else grace)
        with self._finishing:
            while (left := [*filter(ends_here, list(self._running))]) and monotonic() < deadline:
                sleep(0.02)
            wait([helper_pool.submit(partial(_release, each)) for each in left], _RELEASE_WAIT)
            self._running.difference_update(left)


def _release(attempt: Attempt) -> None:
    attempt.release()
    attempt.setup.wake(attempt.turn.conversation)


shutdown = Shutdown()

"""An orderly end of the process: no new turn, a grace period, and the rest released at once."""

import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import wait
from datetime import timedelta
from time import monotonic, sleep
from types import FrameType
from typing import Any, Protocol

from django.conf import settings

from chat_state.internals import before_threads_end
from chat_state.process.threads import background_pool, helper_pool

# Under the 10 s after which Docker, the least patient of the usual supervisors, kills.
_GRACE = 8.0
_RELEASE_WAIT = 1.0
_HEAD_START = 0.5


class Work(Protocol):
    """A running turn, as a shutdown sees it."""

    @property
    def is_attended(self) -> bool:
        """Whether a request waits for it, so that a server's own grace period covers it."""

    def release(self) -> None:
        """Give it back to the store, for another process to run."""


class Shutdown:
    """Knows this process's running turns."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.has_begun = False
        self.running: set[Work] = set()
        self._is_over = False

    def listen(self) -> None:
        """Come before the SIGTERM handler that there is now, and before the process exits."""
        before_threads_end(self._at_exit)
        before = signal.getsignal(signal.SIGTERM)
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and before not in (None, signal.SIG_IGN):
            self.on_sigterm(before if callable(before) else None)

    def on_sigterm(self, then: Callable[[int, FrameType | None], object] | None) -> None:
        """Shut down, and then call this handler, or with None die of the signal."""

        def ends_here(work: Work) -> bool:
            return then is None or not work.is_attended

        def finish_and_signal_again() -> None:
            self._finish(ends_here)
            self._is_over = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

        def handler(number: int, frame: FrameType | None) -> None:
            self.has_begun = True
            if not self._is_over and any(map(ends_here, list(self.running))):
                # Not in this thread, which may be the one that runs a turn.
                threading.Thread(target=finish_and_signal_again, daemon=True).start()
            elif then:
                then(number, frame)
            else:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)

        signal.signal(signal.SIGTERM, handler)

    def _at_exit(self) -> None:
        # A script may end just after its dispatch, before the pool has claimed the turn.
        deadline = monotonic() + _HEAD_START
        while background_pool.load and not self.has_begun and monotonic() < deadline:
            sleep(0.01)
        self.has_begun = True
        self._finish(lambda work: True)

    def _finish(self, ends_here: Callable[[Work], bool]) -> None:
        grace: Any = getattr(settings, "CHAT_STATE_SHUTDOWN_GRACE", _GRACE)
        deadline = monotonic() + (grace.total_seconds() if isinstance(grace, timedelta) else grace)
        while (left := list(filter(ends_here, list(self.running)))) and monotonic() < deadline:
            sleep(0.02)
        self.running.difference_update(left)
        wait([helper_pool.submit(work.release) for work in left], _RELEASE_WAIT)


shutdown = Shutdown()

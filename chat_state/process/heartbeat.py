"""The one thread that keeps time, out of reach of a blocked handler or event loop."""

import math
import threading
from collections.abc import Callable
from time import monotonic

from chat_state.log import logger
from chat_state.process.forks import ResetOnFork

Beat = Callable[[], object]
"""A timed callback. It must hand I/O to a pool and never wait, or all others would be late."""


class Heartbeat(ResetOnFork):
    """Calls beats when they are due. Its thread starts with the first one."""

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[Beat, float] = {}
        self._wake_at = math.inf
        self._thread: threading.Thread | None = None

    def after(self, delay: float, beat: Beat) -> None:
        """Call ``beat`` once, in ``delay`` seconds, unless it is due sooner already."""
        with self._changed:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="chat_state-heartbeat", daemon=True
                )
                self._thread.start()
            self._due[beat] = due = min(monotonic() + delay, self._due.get(beat, math.inf))
            # Most beats are cancelled long before they are due, and never wake the thread.
            if due < self._wake_at:
                self._wake_at = due
                self._changed.notify()

    def cancel(self, beat: Beat) -> None:
        """Cancel a scheduled ``beat``, unless its call has begun."""
        with self._changed:
            self._due.pop(beat, None)

    def _run(self) -> None:
        while True:
            for beat in self._wait():
                try:
                    beat()
                except Exception:
                    logger.exception("A timed call of chat_state's failed")

    def _wait(self) -> list[Beat]:
        with self._changed:
            if self._wake_at <= monotonic():
                self._wake_at = min(self._due.values(), default=math.inf)
            self._changed.wait(min(self._wake_at - monotonic(), threading.TIMEOUT_MAX))
            now = monotonic()
            beats = [beat for beat, due in self._due.items() if due <= now]
            for beat in beats:
                del self._due[beat]
            return beats


heartbeat = Heartbeat()

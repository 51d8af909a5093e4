"""The one thread that renews leases and locks, out of reach of a blocked handler or loop."""

import logging
import math
import os
import threading
from collections.abc import Callable
from time import monotonic

from chat_state.process.threads import adopt_thread

logger = logging.getLogger("chat_state")

Beat = Callable[[], float | None]
"""Does a little work, then returns the seconds until its next call, or None to stop."""


class Heartbeat:
    """Calls beats when they are due. Its thread starts with the first one."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[Beat, float] = {}
        self._wake_at = math.inf
        self._thread: threading.Thread | None = None

    def start(self, beat: Beat, delay: float) -> None:
        """Call ``beat`` after ``delay`` seconds, and then whenever it asks."""
        with self._changed:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="chat_state-heartbeat", daemon=True
                )
                self._thread.start()
            self._due[beat] = due = monotonic() + delay
            # Most turns end long before their first renewal, and never wake the thread.
            if due < self._wake_at:
                self._wake_at = due
                self._changed.notify()

    def stop(self, beat: Beat) -> None:
        """Call it no more."""
        with self._changed:
            self._due.pop(beat, None)

    def _run(self) -> None:
        adopt_thread()
        while True:
            for beat in self._wait():
                self._call(beat)

    def _wait(self) -> list[Beat]:
        with self._changed:
            now = monotonic()
            earliest = min(self._due.values(), default=math.inf)
            if self._wake_at <= now or earliest < self._wake_at:
                self._wake_at = earliest
            if self._wake_at > now:
                self._changed.wait(min(self._wake_at - now, threading.TIMEOUT_MAX))
            now = monotonic()
            return [beat for beat, due in self._due.items() if due <= now]

    def _call(self, beat: Beat) -> None:
        if beat not in self._due:
            return
        try:
            delay = beat()
        except Exception:
            logger.exception("A renewal failed and will not be repeated")
            delay = None
        with self._changed:
            if delay is None:
                self._due.pop(beat, None)
            elif beat in self._due:
                self._due[beat] = monotonic() + delay


heartbeat = Heartbeat()

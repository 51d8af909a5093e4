"""When a user's function must stop."""

import math
from time import monotonic

from chat_state.process.heartbeat import heartbeat
from chat_state.process.waiting import Flag

# A coroutine is timed out by its own caller, which can then go on on the same event loop.
# ``overrun`` comes this much later, for functions that block.
_GRACE = 0.25


class TimeLimit:
    """A function's time limit: it must stop once ``stopped`` is set, or after ``seconds``."""

    def __init__(self, seconds: float, *, watch: bool) -> None:
        """Without ``watch``, no thread is started, and ``overrun`` is never done."""
        self.seconds, self._watch, self._deadline = seconds, watch, math.inf
        self.stopped = Flag()
        self.overrun = Flag()
        """Done if the function is still running after its time."""

    def stop(self) -> None:
        self.stopped.set()

    def start_clock(self) -> None:
        """Start timing, as the function starts. The wait for a thread does not count."""
        self._deadline = monotonic() + self.seconds
        if self._watch:
            heartbeat.after(self.seconds + _GRACE, self._on_overrun)

    def stop_clock(self) -> None:
        """Stop timing, as the function ends. If it ended in time, it never counts as late."""
        heartbeat.cancel(self._on_overrun)
        if self.time_left() > 0:
            self._deadline = math.inf

    def time_left(self) -> float:
        return self._deadline - monotonic()

    def _on_overrun(self) -> None:
        self.stop()
        self.overrun.set()

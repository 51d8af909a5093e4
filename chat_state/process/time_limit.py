"""When a user's function must stop."""

import math
from time import monotonic

from chat_state.process.heartbeat import heartbeat
from chat_state.process.waiting import Flag

# A coroutine is timed out by its own caller, which can then go on on the same event loop.
# ``overrun`` comes this much later, for functions that block.
_GRACE = 0.25


class TimeLimit:
    """It must stop once ``stopped`` is done, or ``seconds`` after it started."""

    def __init__(self, seconds: float, *, watch: bool) -> None:
        """Without ``watch``, no thread is started, and ``overrun`` is never done."""
        self.seconds, self._watch, self._deadline = seconds, watch, math.inf
        self.stopped = Flag()
        self.overrun = Flag()
        """Done if the function is still running after its time."""

    def stop(self) -> None:
        self.stopped.set()

    def start_clock(self) -> None:
        """The function starts now. Waiting for a thread was none of its time."""
        self._deadline = monotonic() + self.seconds
        if self._watch:
            heartbeat.after(self.seconds + _GRACE, self._on_overrun)

    def stop_clock(self) -> None:
        """The function has ended. If it was in time, it stays so."""
        heartbeat.cancel(self._on_overrun)
        if self.time_left() > 0:
            self._deadline = math.inf

    def time_left(self) -> float:
        return self._deadline - monotonic()

    def _on_overrun(self) -> None:
        self.stop()
        self.overrun.set()

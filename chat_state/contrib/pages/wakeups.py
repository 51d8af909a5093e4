"""Decides when a stream wakes to send more. The more answers a process streams, the less often."""

from collections.abc import Callable, Iterator
from time import monotonic
from weakref import WeakSet

# For all streams of a process together, until each has reached the longest interval.
WAKEUPS_A_SECOND = 300
LONGEST_INTERVAL = 0.4

_active: WeakSet["Wakeups"] = WeakSet()


def interval() -> float:
    """The least seconds between two pieces of one stream. A lone stream has no delay."""
    return min(max(len(_active) - 1, 0) / WAKEUPS_A_SECOND, LONGEST_INTERVAL)


class Wakeups:
    """Decides when one stream wakes. Any thread may call ``wake`` and ``note_piece``."""

    def __init__(self, interrupt: Callable[[], object]) -> None:
        """``interrupt`` ends the stream's current wait, or its next one."""
        self._interrupt = interrupt
        self._is_urgent = self._has_piece = self._waits_for_piece = False
        self._woke_at = monotonic()

    def wake(self) -> None:
        """Wake the stream at once, whatever the load."""
        self._is_urgent = True
        self._interrupt()

    def note_piece(self) -> None:
        """Note that a draft has grown. Until the interval has passed, this only sets a flag."""
        self._has_piece = True
        if self._waits_for_piece:
            self._waits_for_piece = False
            self._interrupt()

    def waits(self, deadline: float) -> Iterator[float]:
        """The seconds of each wait that the stream makes before it reads its view again."""
        pause = min(self._woke_at + interval(), deadline) - monotonic()
        if pause > 0 and not self._is_urgent:
            yield pause
        self._waits_for_piece = True
        if not (self._is_urgent or self._has_piece):
            yield deadline - monotonic()
        self._is_urgent = self._has_piece = self._waits_for_piece = False
        self._woke_at = monotonic()

    def set_active(self, is_active: bool) -> None:
        """Count the stream towards the load, or not. It counts while a turn of its chat runs."""
        if is_active:
            _active.add(self)
        else:
            _active.discard(self)

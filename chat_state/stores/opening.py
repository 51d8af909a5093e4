"""The usual event comes to an idle conversation, so it can be recorded with no read before it."""

from abc import ABC, abstractmethod
from time import monotonic

from chat_state.stores.records import Append, Change, Conversation, Head, Opened, Snapshot

MAX_LAG = 0.25
"""By how much an assumed clock may be behind the store's. It may never be ahead."""
MAX_STATE = 32_768
"""The largest state, in bytes, that comes back with a claim."""
# Two clocks drift apart by a few milliseconds in this time.
_CLOCK_LIFE = 60.0


class Opening(ABC):
    """For a ``TurnStorage`` whose server can check an assumption and commit in one round trip."""

    _clock = (0.0, -float("inf"))

    @abstractmethod
    def now(self) -> float:
        """The store's time."""

    @abstractmethod
    def open(
        self, assumed: Snapshot, change: Change, append: Append | None, *, needs_subscription: bool
    ) -> Opened | Snapshot:
        """Commit a change that adds one turn, or else give the snapshot as it really is.

        It commits if the conversation has no unfinished turn or timer, the turn's event is new,
        and the assumed clock is within ``MAX_LAG``. ``append`` may be left undone.
        """

    def note_clock(self, clock: float) -> None:
        """The store has just told its time."""
        self._clock = clock, monotonic()

    def assume_idle(self, conversation: Conversation) -> Snapshot:
        """A snapshot to decide on, and then give to ``open``."""
        if monotonic() - self._clock[1] > _CLOCK_LIFE:
            self.note_clock(self.now())
        (clock, read_at), at = self._clock, monotonic()
        return Snapshot(conversation, clock + at - read_at, at, Head(), True, is_assumed=True)

"""What a protocol has to do for a stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from chat_state.contrib.pages.view import NewerDrafts, View

Event = dict[str, Any] | str


class Encoder(ABC):
    """Turns each new view of a conversation into one protocol's events."""

    is_done = False
    pause = 0.0
    """The seconds to wait before the next view. If it is ever set, events are made off the loop."""
    thread_share = 0.75
    """Under WSGI, the stream waits only if no more than this share of the threads then wait."""

    @abstractmethod
    def events(self, view: View, newer: NewerDrafts) -> Iterable[Event]:
        """Return the events that bring the client from the last view to this one.

        ``newer`` has the latest words of the view's unfinished replies.
        """

    @abstractmethod
    def cut(self) -> Iterable[Event]:
        """Return the events that end the stream early, so that it does not look finished."""

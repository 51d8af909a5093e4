"""The state that came with a claim, which saves a handler's first read its round trip."""

from time import monotonic
from weakref import WeakValueDictionary

# The lease keeps other turns out. This bounds what a write outside any turn can be missed by.
_LIFE = 0.05

_latest: WeakValueDictionary[str, "ClaimedState"] = WeakValueDictionary()


class ClaimedState:
    """It stands for the present until it is old, or this process writes the state."""

    def __init__(self, conversation_id: str, text: str | None) -> None:
        self.text, self._id, self._until = text, conversation_id, monotonic() + _LIFE
        _latest[conversation_id] = self

    def is_current(self) -> bool:
        """Whether a read may use it."""
        return _latest.get(self._id) is self and monotonic() < self._until


def forget(conversation_id: str) -> None:
    """The conversation's state is about to be written."""
    _latest.pop(conversation_id, None)

"""What an object of ours does when its process forks."""

import os
from abc import ABC, abstractmethod

# Closing, or even collecting, a parent's connection or event loop would break it for the parent.
_inherited: list[object] = []


class ResetOnFork(ABC):
    """A base for process-wide objects. A forked child resets them, as it lacks their threads."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._after_fork)

    @abstractmethod
    def _reset(self) -> None:
        """Give each attribute its first value."""

    def _after_fork(self) -> None:
        _inherited.append(vars(self).copy())
        self._reset()

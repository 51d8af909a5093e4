"""Bounded thread pools that outlive requests and survive ``fork``."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor


class _Ownership(threading.local):
    ours = False


_thread = _Ownership()


def adopt_thread() -> None:
    _thread.ours = True


def in_own_thread() -> bool:
    """Whether no request or task cycle will ever close this thread's connections."""
    return _thread.ours


class Pool:
    """An executor that a forked child gets afresh."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self.size = name, size
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.executor = ThreadPoolExecutor(self.size, f"chat_state-{self._name}", adopt_thread)


# Store calls are short, and with more threads than this they only queue for the GIL.
store_pool = Pool("store", 4)
# Sync handlers under ``adispatch`` mostly wait for a model, and must not hold up store calls.
handler_pool = Pool("handler", 32)

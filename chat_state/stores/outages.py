"""Tries a store call again. Whoever uses this must know that the call is safe to repeat."""

import time
from collections.abc import Callable
from typing import TypeVar

from chat_state.exceptions import StoreUnavailable
from chat_state.process.waiting import sleep

T = TypeVar("T")

TIMEOUT = 5.0
"""For how long a server may be silent, on connecting or after a statement, by default."""

# The first try again only replaces a broken connection. The later ones wait for a server.
_PAUSES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.4)


def retry_on_outage(
    call: Callable[[], T],
    patience: float,
    on: type[StoreUnavailable] = StoreUnavailable,
    note_failure: Callable[[], object] = lambda: None,
) -> T:
    """Call until it works, or until it has failed again ``patience`` seconds after it first did."""
    deadline, failures = None, 0
    while True:
        try:
            return call()
        except on:
            note_failure()
            now, pause = time.monotonic(), _PAUSES[min(failures, len(_PAUSES) - 1)]
            deadline, failures = deadline or now + patience, failures + 1
            if now + pause >= deadline:
                raise
            sleep(pause)

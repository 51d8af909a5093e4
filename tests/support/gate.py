"""Keeps one turn running, in a thread, while a test does other things."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from django.db import connections


class Gate:
    def __init__(self):
        self._entered, self._open = threading.Event(), threading.Event()

    def wait(self):
        """Call this in the handler."""
        self._entered.set()
        assert self._open.wait(60)

    def open(self):
        self._open.set()

    @contextmanager
    def holding(self, channel, event):
        def dispatch():
            try:
                return channel.dispatch(event)
            finally:
                connections.close_all()

        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(dispatch)
            try:
                assert self._entered.wait(60)
                yield outcome
            finally:
                self._open.set()

"""Under WSGI a stream that waits holds one of the server's threads, so only some streams may."""

import math
import threading
from weakref import WeakSet

from django.core.signals import request_started
from django.http import HttpRequest

from chat_state.contrib.pages.internals import is_called_by_test_client, requests_at_once
from chat_state.internals import in_test_run


class WaitingStreams:
    """The streams of this process that hold a thread."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._streams: WeakSet[object] = WeakSet()
        self._seen: WeakSet[threading.Thread] = WeakSet()

    def server_threads(self, request: HttpRequest) -> float:
        """Return how many threads the server is known to have.

        Call this in the request's thread.
        """
        if in_test_run() or is_called_by_test_client():  # There is no server.
            return math.inf
        if known := requests_at_once():  # First, since gevent's server denies having threads.
            return known
        if not request.META.get("wsgi.multithread"):
            return 1
        request_started.connect(self._note_thread)
        self._note_thread()
        with self._mutex:
            return sum(thread.is_alive() for thread in self._seen)

    def _note_thread(self, **signal: object) -> None:
        with self._mutex:
            self._seen.add(threading.current_thread())

    def add(self, stream: object, limit: float) -> bool:
        """Add a stream if no more than ``limit`` then wait. Return whether the stream may wait."""
        with self._mutex:
            if len(self._streams) + 1 <= limit:
                self._streams.add(stream)
            return stream in self._streams

    def discard(self, stream: object) -> None:
        with self._mutex:
            self._streams.discard(stream)


waiting_streams = WaitingStreams()

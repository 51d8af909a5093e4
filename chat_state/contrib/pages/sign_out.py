"""Notices that the actor of an open stream has signed out.

A request keeps the session and the user that it first read. So a copy of it is sent through the
site's middleware again, and its route answers that copy with the actor's tag alone.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from io import BytesIO
from time import monotonic

from django.conf import settings
from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.base import BaseHandler
from django.core.handlers.wsgi import WSGIRequest
from django.db import connections
from django.http import HttpRequest

from chat_state.contrib.pages import sessions
from chat_state.contrib.pages.identity import USER_HEADER
from chat_state.process.threads import Pool

CHECK_EVERY = 20.0
# A stream whose check has not answered by then ends too.
CHECK_PATIENCE = 8.0
_IS_CHECK = "chat_state.is_check"
_checks = Pool("sessions", 4)


def is_check(request: HttpRequest) -> bool:
    """Whether the request is a copy that checks a sign-in.

    No client can set its key in ``META``, since those of headers start with HTTP_.
    """
    return _IS_CHECK in request.META


class SignIn:
    """Keeps checking that a stream's actor is still signed in. None of its methods blocks."""

    def __init__(self, request: HttpRequest, tag: str) -> None:
        self._request, self._tag = request, tag
        self._confirmed_at = self._asked_at = monotonic()
        self._check: Future[str | None] | None = None

    @property
    def due_at(self) -> float:
        """When ``is_still_valid`` must be called next."""
        return self._confirmed_at + CHECK_EVERY + (CHECK_PATIENCE if self._check else 0)

    def is_still_valid(self, wake: Callable[[], object]) -> bool:
        """Whether the stream may go on. ``wake`` is called when a check has ended."""
        if self._check and self._check.done():
            if self._check.exception() or self._check.result() != self._tag:
                return False
            self._confirmed_at, self._check = self._asked_at, None
        if not self._check and self.due_at <= monotonic():
            self._asked_at, self._check = monotonic(), _checks.start(self._current_tag)
            self._check.add_done_callback(lambda check: wake())
        return monotonic() < self.due_at

    def _current_tag(self) -> str | None:
        request = _copy_of(self._request)
        try:
            response = _handler(*settings.MIDDLEWARE).get_response(request)
        finally:
            connections.close_all()
        # A session that is kept in its cookie stays valid in our copy after a sign-out.
        session = getattr(request, "session", None)
        is_unknown = sessions.is_in_cookie(session) and request.session.accessed
        return None if is_unknown else response.get(USER_HEADER)


class _Copy(HttpRequest):
    """A request for a sign-in check.

    A check is no activity of the user's, so its session cannot be saved.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if name == "session" and hasattr(value, "save"):
            sessions.make_read_only(value)
        super().__setattr__(name, value)


class _ASGICopy(_Copy, ASGIRequest):
    pass


class _WSGICopy(_Copy, WSGIRequest):
    pass


def _copy_of(request: HttpRequest) -> HttpRequest:
    """Return a GET request with the same address and headers, marked as a check."""
    copy: HttpRequest
    if isinstance(request, ASGIRequest):
        copy = _ASGICopy({**request.scope, "method": "GET"}, BytesIO())
    else:
        # Django has decoded these two, and would do so again.
        paths = {
            name: request.META[name].encode().decode("latin-1")
            for name in ("PATH_INFO", "SCRIPT_NAME")
        }
        empty = {"REQUEST_METHOD": "GET", "CONTENT_LENGTH": "0", "wsgi.input": BytesIO()}
        copy = _WSGICopy(request.META | paths | empty)
    copy.META[_IS_CHECK] = True
    return copy


@cache
def _handler(*middleware: str) -> BaseHandler:
    handler = BaseHandler()
    handler.load_middleware()
    return handler

"""What the chat needs to know of a request's session, and what it must not do to it."""

from typing import Any

from django.conf import settings
from django.contrib.sessions.backends.signed_cookies import SessionStore as CookieSession
from django.http import HttpRequest, HttpResponseBase


def is_new(request: HttpRequest) -> bool:
    """Whether this request has made its session, and so has brought no cookie for it."""
    if not getattr(getattr(request, "session", None), "modified", False):
        return False
    key = getattr(request.session, "session_key", None)
    return key is None or key != request.COOKIES.get(settings.SESSION_COOKIE_NAME)


def make_read_only(session: Any) -> None:
    """Disable saving and deleting on this object, so that it cannot change the stored session."""

    async def ignore(*arguments: object, **options: object) -> None:
        pass

    session.save = session.delete = lambda *arguments, **options: None
    session.asave = session.adelete = ignore


def is_in_cookie(session: object) -> bool:
    """Whether the cookie holds the whole session, which then no sign-out elsewhere can end."""
    return isinstance(session, CookieSession)


def leave_alone(request: HttpRequest, response: HttpResponseBase) -> None:
    """Have Django save the session, and set or delete its cookie, only if it has been changed.

    The request then puts off no idle timeout. And if its answer lands after a sign-in in another
    tab, that sign-in keeps its cookie. A refused request begins no session either, since such a
    sign-in may be what has ended its old one.
    """
    _send_no_old_csrf_cookie(request, response)
    session: Any = getattr(request, "session", None)
    if not hasattr(session, "save"):
        return
    name, save, set_cookie = settings.SESSION_COOKIE_NAME, session.save, response.set_cookie
    has_one = name in request.COOKIES if is_in_cookie(session) else session.session_key is not None
    may_write = has_one or not is_refusal(response)

    def save_if_changed(must_create: bool = False) -> None:
        if must_create or (may_write and session.modified):
            save(must_create=must_create)

    def set_if_changed(key: str, *arguments: Any, **options: Any) -> None:
        if key != name or (may_write and session.modified):
            set_cookie(key, *arguments, **options)

    session.save = save_if_changed
    response.set_cookie = set_if_changed  # type: ignore[method-assign]


def _send_no_old_csrf_cookie(request: HttpRequest, response: HttpResponseBase) -> None:
    """Django renews the cookie whenever a token is used: in the view, or later in a template."""
    name, set_cookie = settings.CSRF_COOKIE_NAME, response.set_cookie

    def drop() -> None:
        if name in response.cookies and response.cookies[name].value == request.COOKIES.get(name):
            del response.cookies[name]

    def set_unless_old(*arguments: Any, **options: Any) -> None:
        set_cookie(*arguments, **options)
        drop()

    drop()
    response.set_cookie = set_unless_old  # type: ignore[method-assign]


def is_refusal(response: HttpResponseBase) -> bool:
    return 400 <= response.status_code < 500

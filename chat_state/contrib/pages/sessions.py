"""What the chat needs to know of a request's session, and what it must not do to it."""

from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase


def _is_changed(request: HttpRequest) -> bool:
    return bool(getattr(getattr(request, "session", None), "modified", False))


def is_new(request: HttpRequest) -> bool:
    """Whether this request has made its session, and so has brought no cookie for it."""
    if not _is_changed(request):
        return False
    key = getattr(request.session, "session_key", None)
    return key is None or key != request.COOKIES.get(settings.SESSION_COOKIE_NAME)


def make_read_only(session: Any) -> None:
    """Disable saving and deleting on this object, so that it cannot change the stored session."""

    async def ignore(*arguments: object, **options: object) -> None:
        pass

    session.save = session.delete = lambda *arguments, **options: None
    session.asave = session.adelete = ignore


def save_only_if_changed(request: HttpRequest) -> None:
    """Have the request's session saved only if it has been modified.

    This is for a request that the user did not make, which SESSION_SAVE_EVERY_REQUEST would count
    as activity.
    """
    session: Any = getattr(request, "session", None)
    if save := getattr(session, "save", None):

        def save_if_changed(must_create: bool = False) -> None:
            if must_create or session.modified:
                save(must_create=must_create)

        session.save = save_if_changed


def is_changed_under_cookie(request: HttpRequest) -> bool:
    """Whether the request has brought a session cookie, and has changed or replaced the session."""
    return _is_changed(request) and settings.SESSION_COOKIE_NAME in request.COOKIES


def protect_cookie(request: HttpRequest, response: HttpResponseBase, *, has_actor: bool) -> None:
    """Keep a refusal, or a read that changes no session, from replacing or deleting its cookie.

    The user may have signed in since the browser sent the request, and would be signed out again.
    """
    name, set_cookie = settings.SESSION_COOKIE_NAME, response.set_cookie
    if name not in request.COOKIES or (has_actor and request.method != "GET"):
        return

    def set_if_needed(key: str, *arguments: Any, **options: Any) -> None:
        if key != name or (has_actor and _is_changed(request)):
            set_cookie(key, *arguments, **options)

    response.set_cookie = set_if_needed  # type: ignore[method-assign]

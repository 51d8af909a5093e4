"""What every route does first: it checks CSRF, finds the actor, and reads the body."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import wraps
from typing import NamedTuple
from urllib.parse import quote

from django.conf import settings
from django.core.handlers.asgi import ASGIRequest
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from django.middleware.csrf import get_token
from django.utils.cache import add_never_cache_headers
from django.utils.translation import gettext as _
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.http import require_http_methods

from chat_state.contrib.pages import sessions
from chat_state.contrib.pages.attachments import MAX_FILE, file_too_large
from chat_state.contrib.pages.chat import COUNT, MAX_COUNT, WebChat
from chat_state.contrib.pages.feed import Reader
from chat_state.contrib.pages.identity import USER_HEADER, is_forgotten, is_visitor, user_tag
from chat_state.contrib.pages.options import Options
from chat_state.contrib.pages.refusals import Refused, refusal_for
from chat_state.contrib.pages.sign_out import is_check
from chat_state.contrib.platforms import Shape, parse
from chat_state.exceptions import InvalidValue
from chat_state.process.threads import adopting_thread

_ROOM_FOR_FORM = 64 * 1024


class Visit(NamedTuple):
    """One request, by an actor who is known."""

    request: HttpRequest
    options: Options
    actor: object
    tag: str
    prefix: str
    """The path of all the routes, with no slash at its end."""
    unless_streaming: ExitStack
    """Closed when the request gets any response but a stream."""

    def chat(self, name: str) -> WebChat:
        return WebChat(self.request, self.options, self.actor, name, self.prefix)

    def reader(self, chat: WebChat, count: int = COUNT) -> Reader:
        """Open a stream's reader.

        Call this before anything is read or stored, since there may be too many streams.
        """
        reader = chat.reader(count, is_visitor(self.request, self.actor))
        self.unless_streaming.callback(reader.close)
        return reader

    def body(self, shape: type[Shape], protocol: str) -> Shape:
        try:
            payload = json.loads(self.request.body or "{}")
        except (ValueError, RecursionError):
            raise InvalidValue("The request's body is not JSON.") from None
        return parse(shape, payload, protocol)

    @property
    def history_count(self) -> int:
        given = self.request.GET.get("count", str(COUNT))
        if not (given.isascii() and given.isdecimal() and 0 < int(given[:9]) <= MAX_COUNT):
            raise InvalidValue(f"count must be a number from 1 to {MAX_COUNT:,}.")
        return int(given[:9])


def session(visit: Visit) -> HttpResponseBase:
    """Who is signed in, and what a client needs in order to post under any CSRF setting."""
    header = settings.CSRF_HEADER_NAME.removeprefix("HTTP_").replace("_", "-")
    token = get_token(visit.request)
    return JsonResponse({"user": visit.tag, "csrf_token": token, "csrf_header": header})


def _store_connections(visit: Visit) -> AbstractContextManager[None]:
    """Have a request's store calls borrow our connections under ASGI, where each would open one.

    An inline handler runs in the request, and keeps the request's connection.
    """
    is_inline = visit.options.channel.setup.delivery.answers_caller
    borrows = isinstance(visit.request, ASGIRequest) and not is_inline
    return adopting_thread() if borrows else nullcontext()


def _is_too_large_a_form(request: HttpRequest) -> bool:
    """Whether a multipart body is too large for one file.

    Django bounds every other kind of body.
    """
    try:
        length = int(request.META.get("CONTENT_LENGTH") or 0)
    except ValueError:  # Django then reads none of it.
        return False
    return request.content_type == "multipart/form-data" and length > MAX_FILE + _ROOM_FOR_FORM


def route(
    options: Options, method: str, address: str, handle: Callable[..., HttpResponseBase]
) -> Callable[..., HttpResponseBase]:
    """Make the Django view that calls ``handle`` with a ``Visit`` and the address's names."""

    @csrf_protect
    @require_http_methods([method])
    def serve(request: HttpRequest, **names: str) -> HttpResponseBase:
        if "CSRF_COOKIE" not in request.META:
            get_token(request)  # It sets the cookie, for a client that was served no form.
        tag = ""
        with ExitStack() as unless_streaming:
            try:
                if (actor := options.actor(request)) is None:
                    raise Refused(403, _("Sign in to chat."), "signed_out")
                tag = user_tag(request, actor)
                if request.headers.get(USER_HEADER, tag) != tag:
                    reason = _("Another user has signed in. Reload the page.")
                    raise Refused(403, reason, "other_user")
                prefix = quote(request.path.rsplit("/", address.count("/") + 1)[0])
                visit = Visit(request, options, actor, tag, prefix, unless_streaming)
                with _store_connections(visit):
                    response = handle(visit, **names)
            except Exception as error:
                if (refusal := refusal_for(error)) is None:
                    raise
                response = refusal.response()
            if response.streaming:
                unless_streaming.pop_all()
            else:
                add_never_cache_headers(response)
        if tag and not is_forgotten(request, response):
            response[USER_HEADER] = tag
        return response

    @wraps(handle)
    def view(request: HttpRequest, **names: str) -> HttpResponseBase:
        if is_check(request):
            actor = options.actor(request)
            named = {} if actor is None else {USER_HEADER: user_tag(request, actor)}
            return HttpResponse(status=204, headers=named)
        is_too_large = _is_too_large_a_form(request)
        response = file_too_large().response() if is_too_large else serve(request, **names)
        if request.method == "GET" or sessions.is_refusal(response):
            sessions.leave_alone(request, response)
        return response

    view.chat_options = options  # type: ignore[attr-defined]
    # The middleware would read a form before its size is checked. ``serve`` checks the token.
    view.csrf_exempt = True  # type: ignore[attr-defined]
    view.login_required = False  # type: ignore[attr-defined]  # That is for identify to say.
    for alias in connections:  # In a transaction, a turn would not start until the view returns.
        view = transaction.non_atomic_requests(alias)(view)
    return view

"""What every route does first: it checks CSRF, finds the actor, and reads the body."""

import json
from collections.abc import Callable
from functools import wraps
from typing import NamedTuple

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from django.middleware.csrf import get_token
from django.utils.cache import add_never_cache_headers
from django.utils.translation import gettext as _
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.http import require_http_methods

from chat_state.contrib._shared import Shape, parse
from chat_state.contrib.web.chat import COUNT, MAX_COUNT, Chat, Refused
from chat_state.contrib.web.feed import TooManyStreams
from chat_state.contrib.web.identity import USER_HEADER, user_tag
from chat_state.contrib.web.options import Options
from chat_state.exceptions import InvalidValue, QueueFull, StoreUnavailable


class Visit(NamedTuple):
    """One request, by an actor who is known."""

    request: HttpRequest
    options: Options
    actor: object

    def chat(self, name: str) -> Chat:
        return Chat(self.options.channel, self.actor, name)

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
    return JsonResponse({"user": user_tag(visit.actor), "csrf_token": token, "csrf_header": header})


def route(
    options: Options, method: str, handle: Callable[..., HttpResponseBase]
) -> Callable[..., HttpResponseBase]:
    @csrf_protect
    @require_http_methods([method])
    @wraps(handle)
    def view(request: HttpRequest, **names: str) -> HttpResponseBase:
        get_token(request)  # It sets the cookie, for a client that was served no form.
        tag = ""
        try:
            if (actor := options.actor(request)) is None:
                raise Refused(403, _("Sign in to chat."), "signed_out")
            tag = user_tag(actor)
            if request.headers.get(USER_HEADER, tag) != tag:
                raise Refused(403, _("Another user has signed in. Reload the page."), "other_user")
            response = handle(Visit(request, options, actor), **names)
        except Exception as error:
            response = _refusal(error)
        if tag:
            response[USER_HEADER] = tag
        if not response.streaming:
            add_never_cache_headers(response)
        return response

    view.chat_options = options  # type: ignore[attr-defined]
    view.login_required = False  # type: ignore[attr-defined]  # That is for identify to say.
    for alias in connections:  # In a transaction, a turn would not start until the view returns.
        view = transaction.non_atomic_requests(alias)(view)
    return view


def _refusal(error: Exception) -> JsonResponse:
    match error:
        case Refused():
            status, reason = error.status, str(error)
        case InvalidValue():
            status, reason = 400, str(error)
        case RequestDataTooBig():
            limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
            status, reason = 413, _("The request is too large: the limit is %s bytes.") % limit
        case QueueFull():
            status, reason = 429, _("Too many messages are waiting in this chat.")
        case TooManyStreams():
            status, reason = 503, _("The server has too many open streams. Try again shortly.")
        case StoreUnavailable():
            status, reason = 503, _("The chat is unavailable. Try again shortly.")
        case _:
            raise error
    headers = {"Retry-After": "2"} if status in (429, 503) else {}
    code = {"code": error.code} if isinstance(error, Refused) and error.code else {}
    return JsonResponse({"error": reason, **code}, status=status, headers=headers)

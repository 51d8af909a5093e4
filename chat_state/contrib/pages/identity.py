"""Who is asking, and which conversation is theirs."""

import secrets
from urllib.parse import quote, unquote, urlsplit

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase
from django.urls import Resolver404, resolve
from django.utils.crypto import salted_hmac

from chat_state.contrib.pages import sessions
from chat_state.contrib.pages.tenants import schema_of_users
from chat_state.exceptions import InvalidValue
from chat_state.runtime.events.fields import identifier
from chat_state.stores.records import web_key

USER_HEADER = "X-Chat-User"
_MAX_CHAT = 200
_VISITOR = "chat_state_visitor"
# Keys of request.META, which no client can set.
_VISITOR_NAME, _IS_NEW = "chat_state.visitor", "chat_state.is_new_visitor"


def conversation(actor: object, chat: str) -> str:
    """Return the conversation key of one actor's chat.

    No other actor can name that conversation, whatever they call their own chats.
    """
    chat = identifier(chat, "The chat's id")
    if len(chat) > _MAX_CHAT or "/" in chat or not chat.isprintable():
        raise InvalidValue(
            f"A chat's id has at most {_MAX_CHAT} printable characters, and no slash."
        )
    return web_key(identifier(actor, "The actor"), chat)


def signed_in(request: HttpRequest) -> object:
    """The user's primary key, after their schema if each tenant has a table of users."""
    if not request.user.is_authenticated:
        return None
    schema = schema_of_users()
    return request.user.pk if schema is None else f"{quote(schema, safe='')}:{request.user.pk}"


def visitor(request: HttpRequest) -> str:
    """An ``identify`` function that lets anyone chat, under a random name kept in their session."""
    if (name := request.session.get(_VISITOR)) is None:
        request.META[_IS_NEW] = True
        name = f"visitor-{secrets.token_hex(16)}"
        if USER_HEADER in request.headers:  # It is refused, and must leave the session as it is.
            return str(request.META.setdefault(_VISITOR_NAME, name))
        request.session[_VISITOR] = name
    request.META[_VISITOR_NAME] = name
    return str(name)


def is_visitor(request: HttpRequest, actor: object) -> bool:
    """Whether ``visitor`` has named the actor, who has not signed in."""
    return request.META.get(_VISITOR_NAME) == actor and not _is_signed_in(request)


def is_newcomer(request: HttpRequest) -> bool:
    """Whether the request may have made its own actor, as any number of requests could."""
    return (_IS_NEW in request.META or sessions.is_new(request)) and not _is_signed_in(request)


def is_forgotten(request: HttpRequest, response: HttpResponseBase) -> bool:
    """Whether a refused request has made its actor, who gets no cookie and will not come again."""
    return sessions.is_refusal(response) and (_IS_NEW in request.META or is_newcomer(request))


def _is_signed_in(request: HttpRequest) -> bool:
    return bool(getattr(getattr(request, "user", None), "is_authenticated", False))


def user_tag(request: HttpRequest, actor: object) -> str:
    """An opaque name for the actor, by which a page can tell that its user has changed.

    If the request sends a name that was made with one of SECRET_KEY_FALLBACKS, that is returned.
    """
    text = identifier(actor, "The actor")
    tags = [
        salted_hmac("chat_state.web.user", text, key, algorithm="sha256").hexdigest()[:32]
        for key in (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)
    ]
    return next((tag for tag in tags if tag == request.headers.get(USER_HEADER)), tags[0])


def user_tag_for(request: HttpRequest, prefix: str) -> str:
    """The tag that the routes at ``prefix`` would give to this request.

    It is empty if there is no actor, or if those are not routes of this site.
    """
    address = urlsplit(prefix)
    if address.netloc and address.netloc != request.get_host():
        return ""
    script_name = request.path.removesuffix(request.path_info)
    path = f"{unquote(address.path).rstrip('/')}/session".removeprefix(script_name)
    try:
        view = resolve(path, getattr(request, "urlconf", None)).func
    except Resolver404:
        return ""
    options = getattr(view, "chat_options", None)
    actor = options.actor(request) if options else None
    return "" if actor is None else user_tag(request, actor)

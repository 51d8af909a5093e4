"""Who is asking, and which conversation is theirs."""

import secrets
from urllib.parse import quote

from django.http import HttpRequest

from chat_state.exceptions import InvalidValue
from chat_state.runtime.events.fields import identifier
from chat_state.runtime.outlet import WEB

_MAX_CHAT = 200


def conversation(actor: object, chat: str) -> str:
    """The key of one actor's chat. No other actor can name it, whatever they call their own."""
    chat = identifier(chat, "The chat's id")
    if len(chat) > _MAX_CHAT or "/" in chat or not chat.isprintable():
        raise InvalidValue(
            f"A chat's id has at most {_MAX_CHAT} printable characters, and no slash."
        )
    return f"{WEB}{quote(identifier(actor, 'The actor'), safe='')}:{chat}"


def signed_in(request: HttpRequest) -> object:
    return request.user.pk if request.user.is_authenticated else None


def visitor(request: HttpRequest) -> str:
    """For ``identify``: anyone may chat, under a random name that their session keeps."""
    return str(request.session.setdefault("chat_state_visitor", f"visitor-{secrets.token_hex(16)}"))

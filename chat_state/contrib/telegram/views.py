import json
import re
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.http import require_POST

from chat_state import Channel, Click
from chat_state.contrib._shared import REFUSALS, View, plain_response, webhook
from chat_state.contrib.telegram.events import click, message
from chat_state.exceptions import QueueFull, StoreUnavailable


def webhook_view(channel: Channel[Any], *, secret_token: str, bot_username: str) -> View:
    """``secret_token`` is the one given to ``setWebhook``."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,256}", secret_token or ""):
        raise ImproperlyConfigured("secret_token must be 1 to 256 of A-Z, a-z, 0-9, _ and -.")
    if not bot_username:
        raise ImproperlyConfigured("bot_username must be the bot's name, such as 'support_bot'.")

    @require_POST
    def view(request: HttpRequest) -> HttpResponse:
        given = request.headers.get("X-Telegram-Bot-Api-Secret-Token", "")
        if not constant_time_compare(given, secret_token):
            return plain_response("Wrong secret token.", 403)
        try:
            update = json.loads(request.body)
            event = message(update, bot_username=bot_username)
            pressed = click(update, bot_username=bot_username)
        except (ValueError, RecursionError) as error:
            return plain_response(f"Not a Telegram update. {error}", 400)
        try:
            return _answer(channel, pressed) if pressed else _accept(channel, event)
        except (StoreUnavailable, QueueFull) as error:
            return plain_response(f"{type(error).__name__}: send it again later.", 503)

    return webhook(view)


def _accept(channel: Channel[Any], event: Any) -> HttpResponse:
    if event:
        channel.dispatch(event)
    return HttpResponse()


def _answer(channel: Channel[Any], pressed: Click) -> HttpResponse:
    """A webhook's response may be an API call. Without this one the button keeps spinning."""
    call = {"method": "answerCallbackQuery", "callback_query_id": pressed.data["callback_query_id"]}
    if refusal := REFUSALS.get(channel.dispatch(pressed)):
        call |= {"text": str(refusal), "show_alert": True}
    return JsonResponse(call)

"""The Telegram webhook.

Telegram holds up a chat after any status but 2xx, so an update gets such a status only if it should
be sent again later.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.http import require_POST

from chat_state import Channel, Click, Message, Outcome
from chat_state.contrib.platforms import (
    REFUSALS,
    PlatformEdit,
    View,
    plain_response,
    store_key,
    webhook,
)
from chat_state.contrib.telegram import moves
from chat_state.contrib.telegram.address import Address, bot_name
from chat_state.contrib.telegram.client import Client
from chat_state.contrib.telegram.events import click, edits, message, move
from chat_state.contrib.telegram.outlet import TelegramOutlet
from chat_state.exceptions import (
    InvalidValue,
    PlatformUnavailable,
    QueueFull,
    ReplyRefused,
    RetryLater,
    StoreUnavailable,
)
from chat_state.log import logger

# The photos of an album come within seconds, unless the webhook is down meanwhile.
_ALBUM_TTL = 3600


def webhook_view(
    channel: Channel[Any], *, secret_token: str, bot_username: str, client: Client | None = None
) -> View:
    """Return a bot's webhook view. ``secret_token`` is the one given to ``setWebhook``.

    With a ``client``, ``thread.reply`` reaches this bot's chats, and anonymous admins can click.
    """
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,256}", secret_token or ""):
        raise ImproperlyConfigured("secret_token must be 1 to 256 of A-Z, a-z, 0-9, _ and -.")
    if not bot_username:
        raise ImproperlyConfigured("bot_username must be the bot's name, such as 'support_bot'.")
    bot = bot_name(bot_username)
    if client:
        channel.add_outlet(f"telegram:{bot}:", partial(TelegramOutlet, client))

    @require_POST
    def view(request: HttpRequest) -> HttpResponse:
        given = request.headers.get("X-Telegram-Bot-Api-Secret-Token", "")
        if not constant_time_compare(given, secret_token):
            return plain_response("Wrong secret token.", 403)
        try:
            update = json.loads(request.body)
            if "update_id" not in update:
                raise InvalidValue("It has no update_id.")
        except (ValueError, TypeError, RecursionError) as error:
            return plain_response(f"Not a Telegram update. {error}", 400)
        try:
            if pressed := click(update, bot_username=bot_username):
                pressed = moves.in_first_conversation(channel, pressed)
                return _answer(pressed, _press(channel, pressed, client))
            if event := message(update, bot_username=bot_username):
                event = moves.in_first_conversation(channel, event)
                channel.dispatch(_with_its_album(channel, event))
            elif ids := move(update):
                moves.note(channel, bot, *ids)
            for edited, at in edits(update, bot_username=bot_username):
                PlatformEdit(moves.in_first_conversation(channel, edited), at).apply(channel)
        except InvalidValue as error:
            logger.error(
                "Telegram's update %r cannot be answered: %s",
                update["update_id"],
                type(error).__name__,
            )
            return plain_response(str(error), 200)
        except (StoreUnavailable, QueueFull, PlatformUnavailable, RetryLater) as error:
            return plain_response(f"{type(error).__name__}: send it again later.", 503)
        return HttpResponse()

    return webhook(view)


def _with_its_album(channel: Channel[Any], event: Message) -> Message:
    """Mark a photo as a mention if its album mentions the bot, on a debounced channel.

    Only an album's first photo has the caption, and so the mention.
    """
    if not (channel.config.debounce and (album := event.data.get("media_group_id"))):
        return event
    key = store_key("album", event.conversation, str(album))
    if event.is_mention:
        channel.store.set(key, True, _ALBUM_TTL)
        return event
    return replace(event, is_mention=channel.store.get(key, False))


def _press(channel: Channel[Any], pressed: Click, client: Client | None) -> Outcome:
    """Dispatch a click, and again as the group if it is forbidden to one of the group's admins.

    An anonymous admin writes as the group, but clicks as themselves.
    """
    outcome, chat = channel.dispatch(pressed), pressed.data["chat_id"]
    if outcome is not Outcome.FORBIDDEN or client is None or chat > 0:
        return outcome
    member = {}
    with suppress(ReplyRefused):
        member = client.call("getChatMember", chat_id=chat, user_id=int(pressed.actor or 0))
    if member.get("status") not in ("creator", "administrator"):
        return outcome
    return channel.dispatch(replace(pressed, actor=str(Address.of(pressed.conversation).chat_id)))


def _answer(pressed: Click, outcome: Outcome) -> HttpResponse:
    """Return ``answerCallbackQuery`` as the webhook's response, which may be an API call.

    Without that call the button keeps spinning.
    """
    call = {"method": "answerCallbackQuery", "callback_query_id": pressed.data["callback_query_id"]}
    if refusal := REFUSALS.get(outcome):
        call |= {"text": str(refusal), "show_alert": True}
    return JsonResponse(call)

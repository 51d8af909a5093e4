"""Sends a reply to wherever the event came from."""

import html
import json
from typing import Any
from urllib.request import Request, urlopen

from django.conf import settings

from chat_state import Click, Message, Timer
from chat_state.contrib import slack, telegram
from example_project.support.models import Line

Cause = Message | Click | Timer
LABELS = {"approve": "Approve", "deny": "Deny"}


def post(event: Cause, text: str, buttons: dict[str, str]) -> None:
    {"web": _to_page, "slack": _to_slack, "telegram": _to_telegram}[event.platform](
        event, text, buttons
    )


def slack_client() -> Any:
    from slack_sdk import WebClient  # noqa: PLC0415  # Installed only for Slack.

    return WebClient(settings.SLACK_BOT_TOKEN, base_url=settings.SLACK_API_URL)


def _to_page(event: Cause, text: str, buttons: dict[str, str]) -> None:
    Line.objects.create(conversation=event.conversation, kind="bot", text=text, buttons=buttons)


def _to_slack(event: Cause, text: str, buttons: dict[str, str]) -> None:
    # The reply quotes the user, whose "<!channel>" must not become the bot's.
    text = html.escape(html.unescape(text), quote=False)
    section = {"type": "section", "text": {"type": "plain_text", "text": text}}
    slack_client().chat_postMessage(
        channel=event.data["channel"],
        thread_ts=event.data["thread_ts"],
        text=text,
        blocks=[section, slack.buttons(buttons, LABELS)] if buttons else None,
    )


def _to_telegram(event: Cause, text: str, buttons: dict[str, str]) -> None:
    fields = {
        "chat_id": event.data["chat_id"],
        "message_thread_id": event.data["message_thread_id"],
        "text": text,
        "reply_markup": telegram.buttons(buttons, LABELS) if buttons else None,
    }
    body = json.dumps({name: value for name, value in fields.items() if value is not None})
    url = f"{settings.TELEGRAM_API_URL}/bot{settings.TELEGRAM_BOT_TOKEN}/sendMessage"
    urlopen(Request(url, body.encode(), {"Content-Type": "application/json"}), timeout=10).close()

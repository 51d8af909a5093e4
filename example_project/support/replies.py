"""Sends a reply to wherever the conversation is."""

from typing import Any

from django.conf import settings

from chat_state import Action, Message, Thread
from chat_state.contrib import slack, telegram
from example_project.support import page

ATOMIC = not settings.REDIS_URL
"""A step in Redis can share no transaction with our rows. Their unique keys must do then."""
LABELS = {"approve": "Approve", "deny": "Deny"}


def slack_client() -> Any:
    from slack_sdk import WebClient  # noqa: PLC0415  # Installed only for Slack.

    return WebClient(settings.SLACK_BOT_TOKEN, base_url=settings.SLACK_API_URL)


def telegram_client() -> telegram.Client:
    return telegram.Client(settings.TELEGRAM_BOT_TOKEN, api_url=settings.TELEGRAM_API_URL)


def platform_of(thread: Thread) -> tuple[Any, Any] | None:
    """Its module and client, or None for the web page."""
    if thread.conversation.startswith("slack:"):
        return slack, slack_client()
    return (telegram, telegram_client()) if thread.conversation.startswith("telegram:") else None


def show_received(event: Message | Action) -> None:
    for each in [event.click] if isinstance(event, Action) else [*event.earlier, event]:
        page.show_event(each)


def reply(thread: Thread, text: str, buttons: dict[str, str] | None = None) -> None:
    if platform := platform_of(thread):
        module, client = platform
        module.reply(thread, client, text, buttons=buttons, labels=LABELS)
    else:
        thread.once("post", lambda: page.show_reply(thread, text, buttons or {}), atomic=ATOMIC)
        thread.transcript.append(text)

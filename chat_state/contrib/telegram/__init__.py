"""Telegram: Bot API updates as events, a webhook view, and replies."""

from chat_state.contrib.telegram.client import Client
from chat_state.contrib.telegram.events import click, message
from chat_state.contrib.telegram.replies import areply, buttons, reply
from chat_state.contrib.telegram.views import webhook_view

__all__ = ["Client", "areply", "buttons", "click", "message", "reply", "webhook_view"]

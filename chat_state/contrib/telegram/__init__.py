"""Telegram: Bot API updates as events, and a webhook view."""

from chat_state.contrib.telegram.events import buttons, click, message
from chat_state.contrib.telegram.views import webhook_view

__all__ = ["buttons", "click", "message", "webhook_view"]

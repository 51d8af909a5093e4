"""Slack: its payloads as events, and a slack-bolt app wired to a channel."""

from chat_state.contrib.slack.bolt import connect
from chat_state.contrib.slack.events import buttons, click, message

__all__ = ["buttons", "click", "connect", "message"]

"""Slack: its payloads as events, a slack-bolt app wired to a channel, and replies."""

from chat_state.contrib.slack.bolt import connect
from chat_state.contrib.slack.events import click, message
from chat_state.contrib.slack.replies import areply, buttons, reply

__all__ = ["areply", "buttons", "click", "connect", "message", "reply"]

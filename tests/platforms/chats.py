"""A conversation on a mock platform."""

import asyncio
import time

import pytest

from chat_state.contrib import slack, telegram
from chat_state.testing import advance
from tests.support.events import click, mention, texts
from tests.support.platforms import BOT

SECRET = "123:very-secret"


class Chat:
    """One conversation, on Slack or in a Telegram group."""

    def __init__(self, name, is_async, api, bot):
        self.name, self.is_async, self.api, self.bot = name, is_async, api, bot
        if name == "slack":
            self.module, self.key = slack, "slack:A1:T1:C1:1.0"
            self.client = pytest.importorskip("slack_sdk").WebClient(SECRET, base_url=api.url)
            self.post, self.edit = "chat.postMessage", "chat.update"
            bolt = pytest.importorskip("slack_bolt")
            options = {"signing_secret": "s", "token_verification_enabled": False}
            self.connect = lambda: slack.connect(bolt.App(client=self.client, **options), bot)
        else:
            self.module, self.key = telegram, f"telegram:{BOT}:-7:5"
            self.client = telegram.Client(SECRET, api_url=api.url)
            self.post, self.edit = "sendMessage", "editMessageText"
            options = {"secret_token": "s", "bot_username": BOT, "client": self.client}
            self.connect = lambda: telegram.webhook_view(bot, **options)

    def reply(self, thread, text, **options):
        """The sync call takes a client, and the async one finds it."""
        if self.is_async:
            self.connect()
            return asyncio.run(thread.areply(text, **options))
        return self.module.reply(thread, self.client, text, **options)

    def run(self, handler, seconds=100):
        self.bot.on_message(lambda thread, message: handler(thread))
        self.bot.dispatch(mention(conversation=self.key, platform=self.name))
        advance(self.bot, seconds)

    def press(self, token):
        return self.bot.dispatch(click(token, conversation=self.key, platform=self.name))

    def transcript(self):
        return texts(self.bot.transcripts.list(f"{self.name}:U1", roles=["assistant"]))


def slowly(*chunks):
    for chunk in chunks:
        time.sleep(0.03)  # A model's pace, which is past the pause between two edits.
        if isinstance(chunk, Exception):
            raise chunk
        yield chunk

"""Slack and Telegram, each only if its token is in the environment.

Workers need their outlets too, and load this with the URLs, for Django's checks.
"""

from django.conf import settings
from django.urls import URLPattern, path
from django.views.decorators.csrf import csrf_exempt

from chat_state.contrib import slack, telegram
from example_project.support.bots import support

urlpatterns: list[URLPattern] = []

if settings.SLACK_BOT_TOKEN:
    from slack_bolt import App
    from slack_bolt.adapter.django import SlackRequestHandler
    from slack_sdk import WebClient

    app = App(
        client=WebClient(settings.SLACK_BOT_TOKEN, base_url=settings.SLACK_API_URL),
        signing_secret=settings.SLACK_SIGNING_SECRET,
        # Or every manage.py command would call Slack, and fail when it is away.
        token_verification_enabled=False,
    )
    slack.connect(app, support)
    urlpatterns.append(path("slack/", csrf_exempt(SlackRequestHandler(app).handle)))

if settings.TELEGRAM_BOT_TOKEN:
    view = telegram.webhook_view(
        support,
        client=telegram.Client(settings.TELEGRAM_BOT_TOKEN, api_url=settings.TELEGRAM_API_URL),
        secret_token=settings.TELEGRAM_SECRET_TOKEN,
        bot_username=settings.TELEGRAM_BOT_USERNAME,
    )
    urlpatterns.append(path("telegram/", view))

"""Prints the chats of user 1 of two tenants, on django-tenants. The header X-Tenant selects one."""

import json

from django.db import connection
from django.test import Client
from django.urls import path

urlpatterns = []


def tenant_middleware(get_response):
    from django.contrib.auth.models import User

    def middleware(request):
        connection.set_schema(request.headers["X-Tenant"])
        request.user = User(pk=1)
        return get_response(request)

    return middleware


def main():
    from chat_state import Channel, StoreConfig, TranscriptsConfig
    from chat_state.contrib import web

    bot = Channel(
        "bot",
        store=StoreConfig(transcripts=TranscriptsConfig()),
        identify_tenant=lambda event: event.actor.partition(":")[0],
    )
    bot.on_message(lambda thread, message: thread.reply(f"{message.actor} of {thread.tenant}"))
    urlpatterns.append(path("", web.urls(bot)))
    chats = {}
    for tenant in ("a", "b"):
        client = Client(headers={"X-Tenant": tenant, "Host": "127.0.0.1"})
        client.post("/widget/c/send", {"id": tenant, "text": tenant}, "application/json")
        chats[tenant] = [each["parts"][0]["text"] for each in client.get("/ai/c/messages").json()]
    print(json.dumps(chats))

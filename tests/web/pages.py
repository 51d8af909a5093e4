"""A user of the web chat, through Django's test client."""

import json
from types import ModuleType

from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client
from django.urls import path

from chat_state.contrib import web


def urlconf(bot, **options):
    module = ModuleType("urls")
    module.urlpatterns = [path("chat/", web.urls(bot, **options))]
    return module


def events(response):
    assert response.status_code == 200, response.content
    for piece in response:
        for line in piece.decode().split("\n\n"):
            if line.startswith("data: {"):
                yield json.loads(line[6:])


def text(response):
    return "".join(event.get("delta", "") for event in events(response))


def said(words, id_=None):
    return {"id": id_ or words, "role": "user", "parts": [{"type": "text", "text": words}]}


class User:
    def __init__(self, name="ann", chat="c"):
        headers = {"X-User": name, "X-CSRFToken": "a" * 32, "Host": "127.0.0.1"}
        self.client, self.chat = Client(enforce_csrf_checks=True, headers=headers), chat
        self.client.cookies["csrftoken"] = "a" * 32
        self.key = name and web.conversation(name, chat)

    def post(self, route, body=None, **options):
        return self.client.post(f"/chat/{route}", body or {}, "application/json", **options)

    def ai(self, *messages, **fields):
        return self.post("ai", {"id": self.chat, "messages": messages, **fields})

    def send(self, words, **fields):
        return self.post(f"widget/{self.chat}/send", {"id": words, "text": words, **fields})

    def upload(self, content, name="a.txt", media_type="text/plain"):
        file = SimpleUploadedFile(name, content, media_type)
        return self.client.post(f"/chat/chats/{self.chat}/files", {"file": file})

    def get(self, route="messages", **query):
        return self.client.get(f"/chat/ai/{self.chat}/{route}", query)

    def history(self, **query):
        parts = (message["parts"] for message in self.get(**query).json())
        return ["".join(part.get("text", "") for part in each) for each in parts]

    def page(self, **query):
        """The widget's first view."""
        response = self.client.get(f"/chat/widget/{self.chat}/events", query)
        try:
            return next(events(response), None)
        finally:
            response.close()

    def decide(self, approved, id_=None):
        message = self.get().json()[-1]
        for part in message["parts"]:
            if "approval" in part:
                approval = {"id": id_ or part["approval"]["id"], "approved": approved}
                part |= {"state": "approval-responded", "approval": approval}
        return self.ai(message, messageId=message["id"])

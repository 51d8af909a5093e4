import json
from dataclasses import dataclass
from typing import Any

from chat_sdk import Chat
from chat_sdk.types import WebhookOptions
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponse

from chat_state.contrib.platforms import (
    View,
    keep_running,
    plain_response,
    run_on_shared_loop,
    webhook,
)
from chat_state.exceptions import StoreUnavailable


class _Headers(dict[str, str]):
    """Headers whose ``get`` ignores case.

    Some adapters want a real dict, and some ask for a name in mixed case.
    """

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name.lower(), default)


@dataclass(frozen=True)
class _Request:
    method: str
    url: str
    headers: _Headers
    body: bytes

    async def text(self) -> str:
        return self.body.decode()


def webhook_view(chat: Chat, adapter_name: str) -> View:
    """Return the Django view for one adapter's webhook.

    The view answers as soon as the adapter has, while the handler goes on in the background.
    """
    if adapter_name not in chat.webhooks:
        raise ImproperlyConfigured(f"This Chat has no adapter named {adapter_name!r}.")

    async def handle(request: _Request) -> dict[str, Any]:
        options = WebhookOptions(wait_until=keep_running)
        answer: dict[str, Any] = await chat.webhooks[adapter_name](request, options)
        if answer.get("status", 200) < 300:
            # chat-sdk first uses its state after it has answered, too late to ask for a retry.
            await chat.get_state().is_subscribed("chat_state:probe")
        return answer

    def view(request: HttpRequest) -> HttpResponse:
        headers = _Headers({name.lower(): value for name, value in request.headers.items()})
        given = _Request(request.method or "", request.build_absolute_uri(), headers, request.body)
        try:
            answer = run_on_shared_loop(handle(given))
        except UnicodeDecodeError:
            return plain_response("The body is not UTF-8.", 400)
        except StoreUnavailable:
            return plain_response("StoreUnavailable: send it again later.", 503)
        body = answer.get("body") or ""
        text = body if isinstance(body, str) else json.dumps(body)
        response = plain_response(text, answer.get("status", 200))
        for name, value in (answer.get("headers") or {}).items():
            response[name] = value
        return response

    return webhook(view)

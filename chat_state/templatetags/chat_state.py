"""``{% load chat_state %}{% chat "/chat/" %}``."""

import json
from typing import Any
from urllib.parse import quote

from django.conf import settings
from django.http import HttpRequest
from django.template import Context, Library
from django.utils.translation import gettext as _

from chat_state.contrib.web.identity import user_tag_for

register = Library()
_MODULES = ("session", "storage", "outbox", "view")


@register.inclusion_tag("chat_state/chat.html", takes_context=True)
def chat(
    context: Context, prefix: str, name: object = "main", greeting: str = ""
) -> dict[str, Any]:
    """The widget, for the routes of ``web.urls`` at this ``prefix``, and the chat of this name."""
    words = {
        "you": _("You"),
        "assistant": _("Assistant"),
        "approve": _("Approve"),
        "deny": _("Deny"),
        "sending": _("Sending…"),
        "offline": _("No connection. Trying again…"),
        "server error": _("The server has a problem. Trying again…"),
        "limited": _("Too many requests. Trying again shortly…"),
        "not sent": _("Not sent. {}"),
        "too large": _("The message and its files are too large."),
        "unreadable": _("{} can no longer be read. Attach it again."),
        "retry": _("Try again"),
        "edit": _("Edit"),
        "discard": _("Discard"),
        "remove": _("Remove {}"),
        "reasoning": _("Reasoning"),
        "arguments": _("Arguments"),
        "result": _("Result"),
        "refused": _("The request was refused. Reload the page."),
        "waiting": _("Waiting…"),
        "running": _("Working…"),
        "rerunning": _("Working, on attempt {}…"),
        "retrying": _("Attempt {} failed. Trying again…"),
        "outage": _("A service is unavailable. Waiting for it…"),
        "failed": _("This could not be answered."),
        "stopped": _("Stopped."),
        "interrupted": _("A new message interrupted the first answer."),
        "decided": _("Decided: {}"),
        "timed out": _("Timed out"),
        "expired": _("This request is no longer open."),
        "tool running": _("Running {}…"),
        "tool waiting": _("{} needs approval"),
        "tool done": _("Ran {}"),
        "tool denied": _("Did not run {}"),
    }
    prefix = f"{prefix.rstrip('/')}/"
    request = getattr(context, "request", None) or context.get("request")
    options = {
        "prefix": prefix,
        "url": f"{prefix}widget/{quote(str(name), safe='')}/",
        "user": user_tag_for(request, prefix) if isinstance(request, HttpRequest) else "",
        "max_bytes": settings.DATA_UPLOAD_MAX_MEMORY_SIZE,
        "csrf_header": settings.CSRF_HEADER_NAME.removeprefix("HTTP_").replace("_", "-"),
        "csrf_token": str(context.get("csrf_token", "")),
        "words": words,
    }
    return {
        "options": json.dumps(options),
        "modules": _MODULES,
        "greeting": greeting,
        "nonce": context.get("csp_nonce"),
    }

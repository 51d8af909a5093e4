"""``{% load chat_state %}{% chat "/chat/" %}``."""

import json
from typing import Any
from urllib.parse import quote

from django.conf import settings
from django.template import Context, Library
from django.utils.translation import gettext as _

register = Library()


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
        "refused": _("The request was refused. Reload the page."),
        "waiting": _("Waiting…"),
        "running": _("Working…"),
        "rerunning": _("Working, on attempt {}…"),
        "retrying": _("Attempt {} failed. Trying again…"),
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
    options = {
        "url": f"{prefix.rstrip('/')}/widget/{quote(str(name), safe='')}/",
        "csrf_header": settings.CSRF_HEADER_NAME.removeprefix("HTTP_").replace("_", "-"),
        "csrf_token": str(context.get("csrf_token", "")),
        "words": words,
    }
    return {"options": json.dumps(options), "greeting": greeting, "nonce": context.get("csp_nonce")}

"""``{% load chat_state %}{% chat "/chat/" %}``."""

import json
from typing import Any

from django.conf import settings
from django.http import HttpRequest
from django.template import Context, Library
from django.utils.translation import gettext as _

from chat_state.contrib.pages.attachments import MAX_FILE, MAX_FILES
from chat_state.contrib.pages.identity import user_tag_for

register = Library()
_MODULES = ("session", "storage", "outbox", "elements", "history", "box", "list", "files", "parts")


@register.inclusion_tag("chat_state/chat.html", takes_context=True)
def chat(
    context: Context, prefix: str, name: object = None, greeting: str = "", *, list: bool = False
) -> dict[str, Any]:
    """The widget, for the routes of ``web.urls`` at this ``prefix``, and the chat of this name.

    With ``list``, it also shows the user's past chats, and by default opens a new one.
    """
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
        "session ended": _("Your session has ended. What had not been sent was removed."),
        "too large": _("The message is too large."),
        "file too large": _("{} is larger than %s MiB.") % (MAX_FILE // 2**20),
        "file refused": _("{} is larger than the server takes."),
        "folder": _("{} is a folder. Attach the files in it."),
        "too many files": _("A message may have {} files."),
        "uploading": _("Uploading {}"),
        "sources": _("Sources"),
        "error": _("Error"),
        "stopped early": _("Stopped. What was not answered yet is back in the box."),
        "unreadable": _("{} can no longer be read. Attach it again."),
        "retry": _("Try again"),
        "edit": _("Edit"),
        "discard": _("Discard"),
        "remove": _("Remove {}"),
        "copy message": _("Copy"),
        "copied": _("Copied."),
        "edit message": _("Change this message"),
        "new text": _("The new text"),
        "send new text": _("Change"),
        "again message": _("Answer again"),
        "good message": _("Good answer"),
        "bad message": _("Bad answer"),
        "comment": _("What was wrong? (optional)"),
        "send comment": _("Add comment"),
        "cancel": _("Cancel"),
        "untitled": _("Untitled chat"),
        "no chats": _("No chats yet."),
        "no match": _("No chat has these words."),
        "rename": _("Rename"),
        "title": _("Title"),
        "save": _("Save"),
        "not saved": _("That could not be saved. Try again."),
        "delete": _("Delete"),
        "sure": _("Delete this chat for good?"),
        "reasoning": _("Reasoning"),
        "arguments": _("Arguments"),
        "result": _("Result"),
        "refused": _("The request was refused. Reload the page."),
        "staff": _("You are talking to a person."),
        "waiting": _("Waiting…"),
        "running": _("Working…"),
        "rerunning": _("Working, on attempt {}…"),
        "retrying": _("Attempt {} failed. Trying again…"),
        "outage": _("A service is unavailable. Waiting for it…"),
        "failed": _("This could not be answered."),
        "unanswered": _("This has no answer."),
        "stopped": _("Stopped."),
        "interrupted": _("A new message interrupted the first answer."),
        "decided": _("Decided: {}"),
        "timed out": _("Timed out"),
        "expired": _("This request is no longer open."),
        "tool running": _("Running {}…"),
        "tool waiting": _("{} needs approval"),
        "tool done": _("Ran {}"),
        "tool stopped": _("{} was stopped"),
        "tool failed": _("{} failed"),
        "tool denied": _("Did not run {}"),
    }
    prefix = f"{prefix.rstrip('/')}/"
    request = getattr(context, "request", None) or context.get("request")
    options = {
        "prefix": prefix,
        "name": (None if list else "main") if name is None else str(name),
        "user": user_tag_for(request, prefix) if isinstance(request, HttpRequest) else "",
        "max_bytes": settings.DATA_UPLOAD_MAX_MEMORY_SIZE,
        "max_file": MAX_FILE,
        "max_files": MAX_FILES,
        "csrf_header": settings.CSRF_HEADER_NAME.removeprefix("HTTP_").replace("_", "-"),
        "csrf_token": str(context.get("csrf_token", "")),
        "words": words,
    }
    return {
        "options": json.dumps(options),
        "modules": _MODULES,
        "greeting": greeting,
        "has_list": list,
        "nonce": context.get("csp_nonce"),
    }

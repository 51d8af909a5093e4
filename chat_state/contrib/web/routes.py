"""``urls``: the routes of all clients."""

from collections.abc import Collection
from typing import Any

from django.urls import URLPattern, path

from chat_state import Channel
from chat_state.contrib.pages import (
    Identify,
    MakeContext,
    Options,
    connect,
    route,
    session,
    signed_in,
)
from chat_state.contrib.web import ag_ui, ai_sdk, chat_list, file_routes, news, widget

_ROUTES: list[tuple[str, str, Any, str]] = [
    ("GET", "session", session, "session"),
    ("GET", "chats", chat_list.chats, "chats"),
    ("POST", "chats/<name>/title", chat_list.title, "title"),
    ("POST", "chats/<name>/delete", chat_list.delete, "delete"),
    ("POST", "chats/<name>/feedback", chat_list.feedback, "feedback"),
    ("GET", "chats/<name>/news", news.news, "news"),
    ("POST", "chats/<name>/files", file_routes.upload, "files"),
    ("GET", "chats/<name>/files/<id_>", file_routes.download, "file"),
    ("POST", "ai", ai_sdk.send, "ai"),
    ("GET", "ai/<name>/stream", ai_sdk.resume, "ai-stream"),
    ("POST", "ai/<name>/stop", ai_sdk.stop, "ai-stop"),
    ("GET", "ai/<name>/messages", ai_sdk.messages, "ai-messages"),
    ("POST", "ag-ui", ag_ui.run, "ag-ui"),
    ("GET", "ag-ui/info", ag_ui.info, "ag-ui-info"),
    ("GET", "ag-ui/threads", ag_ui.threads, "ag-ui-threads"),
    ("POST", "ag-ui/agent/<agent>/run", ag_ui.run, "ag-ui-run"),
    ("POST", "ag-ui/agent/<agent>/connect", ag_ui.connect, "ag-ui-connect"),
    ("POST", "ag-ui/agent/<agent>/stop/<name>", ag_ui.stop, "ag-ui-stop"),
    ("GET", "widget/<name>/events", widget.events, "widget-events"),
    ("POST", "widget/<name>/send", widget.send, "widget-send"),
    ("POST", "widget/<name>/click", widget.click, "widget-click"),
    ("POST", "widget/<name>/stop", widget.stop, "widget-stop"),
]


def urls(
    channel: Channel[Any],
    *,
    identify: Identify | None = None,
    context: MakeContext | None = None,
    show_tools: Collection[str] | bool = (),
    show_reasoning: bool = False,
    rate: int | None = 60,
) -> tuple[list[URLPattern], None, None]:
    """The chat's routes, for ``path("chat/", web.urls(channel))``.

    ``identify(request)`` gives the actor, or None for a 403. By default it is the signed-in user.
    ``context(request, sent)`` gives a message's ``thread.context``. ``sent`` has the client's own
    fields, which are not to be trusted.
    The browser gets a tool's arguments and result only if ``show_tools`` names it or is True, and
    the model's reasoning only with ``show_reasoning``. An actor may send ``rate`` messages a
    minute, or any number if it is None.
    """
    identify = signed_in if identify is None else identify
    options = connect(Options(channel, identify, context, show_tools, show_reasoning, rate))
    prefix = f"chat_state-{channel.name.replace(':', '-')}"  # A colon would name a namespace.
    patterns = [
        path(address, route(options, method, address, view), name=f"{prefix}-{name}")
        for method, address, view, name in _ROUTES
    ]
    return patterns, None, None

"""``urls``: the routes of all clients, and the outlet that their replies go through."""

from base64 import b64decode
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.urls import URLPattern, path

from chat_state import Channel, File, Outlet, Part
from chat_state.contrib.web import ag_ui, ai_sdk, identity, widget
from chat_state.contrib.web.site import Identify, route
from chat_state.runtime.events.handlers import check_callable
from chat_state.runtime.outlet import WEB
from chat_state.runtime.replies.content import MAX_LENGTH
from chat_state.stores.arguments import options_of

_ROUTES: list[tuple[str, str, Any]] = [
    ("POST", "ai", ai_sdk.send),
    ("GET", "ai/<name>/stream", ai_sdk.resume),
    ("POST", "ai/<name>/stop", ai_sdk.stop),
    ("GET", "ai/<name>/messages", ai_sdk.messages),
    ("POST", "ag-ui", ag_ui.run),
    ("GET", "ag-ui/info", ag_ui.info),
    ("POST", "ag-ui/agent/<agent>/run", ag_ui.run),
    ("POST", "ag-ui/agent/<agent>/connect", ag_ui.connect),
    ("POST", "ag-ui/agent/<agent>/stop/<name>", ag_ui.stop),
    ("GET", "widget/<name>/events", widget.events),
    ("POST", "widget/<name>/send", widget.send),
    ("POST", "widget/<name>/click", widget.click),
    ("POST", "widget/<name>/stop", widget.stop),
]


class PageOutlet(Outlet):
    """Pages read the transcript, so there is nothing to send."""

    limit, markup, shows_transcript = MAX_LENGTH, "markdown", True

    def post(self, part: Part) -> None:
        return None

    def download(self, file: File) -> list[bytes]:
        return [b64decode(file.reference)]


def urls(
    channel: Channel[Any], *, identify: Identify | None = None
) -> tuple[list[URLPattern], None, None]:
    """The chat's routes, for ``path("chat/", web.urls(channel))``.

    ``identify(request)`` gives the actor, or None for a 403. By default it is the signed-in user.
    """
    if not channel.setup.rules.keeps_transcripts:
        raise ImproperlyConfigured(
            f"A web chat shows its transcript. Give channel {channel.name!r} "
            "StoreConfig(transcripts=TranscriptsConfig())."
        )
    identify = identity.signed_in if identify is None else identify
    with options_of("web.urls"):
        check_callable(identify, "identify", "request")
    channel.add_outlet(WEB, PageOutlet)
    return (
        [path(p, route(channel, identify, method, view)) for method, p, view in _ROUTES],
        None,
        None,
    )

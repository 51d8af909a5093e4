"""Replies and buttons for a client of the caller's own."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from chat_state import Thread
from chat_state.contrib.platforms import (
    Content,
    MakeOutlet,
    Names,
    areply_through,
    buttons_of,
    reply_through,
)
from chat_state.contrib.slack import blocks
from chat_state.contrib.slack.outlet import SlackOutlet

if TYPE_CHECKING:
    from slack_sdk import WebClient
    from slack_sdk.web.async_client import AsyncWebClient

Client: TypeAlias = "WebClient | AsyncWebClient"


def reply(
    thread: Thread,
    client: Client,
    text: Content,
    *,
    buttons: Names = None,
    labels: Names = None,
    markdown: bool = False,
) -> str:
    """``thread.reply``, with a client of your choice."""
    return reply_through(_outlet(client), thread, text, buttons, labels, markdown)


async def areply(
    thread: Thread,
    client: Client,
    text: Content,
    *,
    buttons: Names = None,
    labels: Names = None,
    markdown: bool = False,
) -> str:
    """The async twin of ``reply``."""
    return await areply_through(_outlet(client), thread, text, buttons, labels, markdown)


def buttons(tokens: Mapping[str, str], labels: Names = None) -> dict[str, Any]:
    """The Block Kit block for ``{choice: token}``. A button is labelled with its choice."""
    return blocks.actions(buttons_of(tokens, labels))


def _outlet(client: Client) -> MakeOutlet:
    return partial(SlackOutlet, lambda address: client)

"""Replies and buttons for a client of the caller's own."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from chat_state import Thread
from chat_state.contrib.slack import blocks
from chat_state.contrib.slack.outlet import SlackOutlet
from chat_state.runtime.outlet import MakeOutlet
from chat_state.runtime.replies import Request
from chat_state.runtime.replies.content import Content, Names, buttons_of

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
    return thread.replies.send(Request(text, buttons, labels, markdown, _outlet(client)))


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
    return await thread.replies.asend(Request(text, buttons, labels, markdown, _outlet(client)))


def buttons(tokens: Mapping[str, str], labels: Names = None) -> dict[str, Any]:
    """The Block Kit block for ``{choice: token}``. A button is labelled with its choice."""
    return blocks.actions(buttons_of(tokens, labels))


def _outlet(client: Client) -> MakeOutlet:
    return partial(SlackOutlet, lambda address: client)

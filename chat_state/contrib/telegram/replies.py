"""Replies and buttons for a client of the caller's own."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from chat_state import Thread
from chat_state.contrib.platforms import (
    Content,
    MakeOutlet,
    Names,
    areply_through,
    buttons_of,
    reply_through,
)
from chat_state.contrib.telegram import entities
from chat_state.contrib.telegram.client import Client
from chat_state.contrib.telegram.outlet import TelegramOutlet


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
    """The ``reply_markup`` for ``{choice: token}``. A button is labelled with its choice."""
    return entities.keyboard(buttons_of(tokens, labels))


def _outlet(client: Client) -> MakeOutlet:
    return partial(TelegramOutlet, client)

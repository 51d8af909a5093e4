"""Replies through Slack's Web API."""

import html
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from chat_state import Thread
from chat_state.contrib._outlet import MAX_LABEL, PLATFORM_ERRORS, Outlet, Part
from chat_state.contrib._replies import Content, Names, Posting
from chat_state.contrib.slack.address import Address
from chat_state.contrib.slack.events import ACTION_PREFIX
from chat_state.exceptions import (
    ChatStateError,
    InvalidValue,
    PlatformUnavailable,
    ReplyRefused,
    RetryLater,
)

if TYPE_CHECKING:
    from slack_sdk import WebClient
    from slack_sdk.web.async_client import AsyncWebClient

Client: TypeAlias = "WebClient | AsyncWebClient"

_MAX_BUTTONS = 25
_PASSING = (
    *("fatal_error", "internal_error", "request_timeout", "service_unavailable"),
    *("org_login_required", "team_added_to_org", "token_expired", "update_failed"),
)
# For a 429 that names no time. Slack counts its limits by the minute.
_DEFAULT_WAIT = 30


def reply(
    thread: Thread, client: Client, text: Content, *, buttons: Names = None, labels: Names = None
) -> str:
    """Post a text, or stream its chunks, to the thread's conversation, and return the whole of it.

    It goes into the transcript, and no rerun posts it again. ``buttons`` is ``{choice: token}``.
    """
    return _reply(thread, client, buttons, labels).send(text)


async def areply(
    thread: Thread, client: Client, text: Content, *, buttons: Names = None, labels: Names = None
) -> str:
    """The async twin of ``reply``."""
    return await _reply(thread, client, buttons, labels).asend(text)


def _reply(thread: Thread, client: Client, tokens: Names, labels: Names) -> Posting:
    markup = buttons(tokens, labels) if tokens else None
    return Posting(thread, SlackOutlet(client, thread.conversation), tokens, labels, markup)


def buttons(tokens: Mapping[str, str], labels: Names = None) -> dict[str, Any]:
    """The Block Kit block for ``{choice: token}``. A button is labelled with its choice."""
    texts = [str((labels or {}).get(choice, choice)) for choice in tokens]
    if not 0 < len(texts) <= _MAX_BUTTONS or not all(0 < len(t) <= MAX_LABEL for t in texts):
        raise InvalidValue("Slack takes 1 to 25 buttons, with labels of 1 to 75 characters.")
    elements = [
        {
            "type": "button",
            "action_id": f"{ACTION_PREFIX}{number}",
            "text": {"type": "plain_text", "text": text},
            "value": token,
        }
        for number, (text, token) in enumerate(zip(texts, tokens.values(), strict=True))
    ]
    return {"type": "actions", "elements": elements}


class SlackOutlet(Outlet):
    """A section block takes 3,000 characters, and ``chat.update`` 50 calls a minute."""

    limit, pause = 3000, 1.2

    def __init__(self, client: Client, conversation: str) -> None:
        from slack_sdk import WebClient  # noqa: PLC0415  # The rest works without the extra.

        self._address = Address.of(conversation)
        # A client of our own, since the SDK's retries post twice after a dropped connection.
        options = ("token", "base_url", "timeout", "ssl", "proxy")
        self._client = WebClient(
            **{name: getattr(client, name) for name in options},
            headers=dict(client.headers),
            team_id=client.default_params.get("team_id"),
            retry_handlers=[],
        )

    def width(self, text: str) -> int:
        return len(_escaped(text).encode())  # In bytes, which are never fewer than characters.

    def post(self, part: Part, mark: str) -> Any:
        fields = _fields(part, block_id=mark) | {"thread_ts": self._address.thread_ts}
        # A preview would have Slack fetch any address that a model was talked into writing.
        fields |= {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
        return self._call("chat_postMessage", **fields)["ts"]

    def edit(self, id_: Any, part: Part) -> None:
        self._call("chat_update", ts=id_, **_fields(part))

    def delete(self, id_: Any) -> None:
        self._call("chat_delete", ts=id_)

    def find(self, mark: str) -> Any:
        with suppress(*PLATFORM_ERRORS):  # Better to post twice than never.
            if thread := self._address.thread_ts:
                found = self._call("conversations_replies", ts=thread, limit=1000)
            else:
                found = self._call("conversations_history", limit=100)
            for message in found.get("messages", ()):
                if any(block.get("block_id") == mark for block in message.get("blocks", ())):
                    return message["ts"]
        return None

    def _call(self, method: str, **fields: Any) -> Any:
        try:
            return getattr(self._client, method)(channel=self._address.channel, **fields)
        except Exception as error:
            failure = _as_ours(error)
        raise failure  # Outside the handler, since the SDK's error holds the request's headers.


def _as_ours(error: Exception) -> ChatStateError:
    response: Any = getattr(error, "response", None)
    if not hasattr(response, "status_code"):
        return PlatformUnavailable(f"Slack did not answer: {type(error).__name__}.")
    status, code = response.status_code, str(response.get("error"))
    if status == 429 or code in ("ratelimited", "rate_limited"):
        wait = str(response.headers.get("Retry-After"))
        return RetryLater(int(wait) if wait.isdecimal() else _DEFAULT_WAIT)
    if not re.fullmatch("[a-z_]+", code):
        return PlatformUnavailable(f"Slack answered with status {status}.")
    if status >= 500 or code in _PASSING:
        return PlatformUnavailable(f"Slack failed: {code}.")
    return ReplyRefused(f"Slack refused the reply: {code}.")


def _escaped(text: str) -> str:
    """Without its brackets, "<!channel>" pings nobody."""
    return html.escape(text, quote=False)


def _fields(part: Part, **section: str) -> dict[str, Any]:
    def plain(text: str) -> dict[str, Any]:
        return {"type": "plain_text", "text": _escaped(text), "emoji": False}

    blocks = [{"type": "section", "text": plain(part.text), "expand": True, **section}]
    if part.buttons:
        blocks.append(part.buttons)
    if part.outcome:
        blocks.append({"type": "context", "elements": [plain(part.outcome)]})
    return {"text": _escaped(part.text), "blocks": blocks, "parse": "none"}

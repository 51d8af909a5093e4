"""Sends replies to one conversation, through Slack's Web API."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from django.utils.translation import gettext as _

from chat_state import Channel, File, Outlet, Part
from chat_state.contrib.platforms import Button, CallKind, fetch, retry_later
from chat_state.contrib.slack import blocks, deleted_threads
from chat_state.contrib.slack.address import Address
from chat_state.exceptions import (
    ChatStateError,
    InvalidValue,
    PlatformUnavailable,
    ReplyRefused,
    StoreUnavailable,
)

_TRANSIENT_ERRORS = (
    *("fatal_error", "internal_error", "request_timeout", "service_unavailable"),
    *("org_login_required", "team_added_to_org", "token_expired", "update_failed"),
    *("external_channel_migrating", "migration_in_progress", "enterprise_is_migrating"),
)
# By how much our clock may be ahead of Slack's.
_CLOCK_SLACK = 30
_CURSOR_TTL = 3600


class SlackOutlet(Outlet):
    """Posts, edits and deletes the replies in one Slack conversation.

    Slack allows 3,000 characters in a section, a post a second in a channel, and 50 edits a minute
    in a workspace. Its own streaming calls only append, so a rerun could not take back what they
    have shown.
    """

    limit, pause, markup = 3000, 1.2, "spans"

    def __init__(
        self, client_for: Callable[[Address], Any], channel: Channel[Any], conversation: str
    ) -> None:
        super().__init__(channel, conversation)
        self._client_for, self._address = client_for, Address.of(conversation)

    @cached_property
    def _client(self) -> Any:
        """A ``WebClient`` without the SDK's retries, which post twice if a connection drops."""
        from slack_sdk import WebClient  # noqa: PLC0415  # The rest works without the extra.

        client = self._client_for(self._address)
        options = ("token", "base_url", "timeout", "ssl", "proxy")
        return WebClient(
            **{name: getattr(client, name) for name in options},
            headers=dict(client.headers),
            team_id=client.default_params.get("team_id"),
            retry_handlers=[],
        )

    def fits(self, part: Part) -> bool:
        # In bytes, which are never fewer than characters.
        return len(blocks.escaped(part.text).encode()) <= self.limit

    def check_buttons(self, buttons: tuple[Button, ...]) -> None:
        blocks.actions(buttons)

    def rate_limits(self, call: CallKind) -> dict[str, float]:
        app, workspace, channel, _thread = self._address
        return {f"slack:{app}:{workspace}:{channel if call == 'post' else call}": self.pause}

    def post(self, part: Part) -> Any:
        fields = blocks.fields_of(part) | {"thread_ts": self._address.thread_ts}
        # A preview would have Slack fetch any address that a model was talked into writing.
        fields |= {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
        where, is_in_thread = (self.channel, self.conversation), bool(self._address.thread_ts)
        if (stray := deleted_threads.find(*where) if is_in_thread else None) is None:
            posted = self._in_channel("chat_postMessage", **fields)
            if not is_in_thread or "thread_ts" in posted.get("message", fields):
                return posted["ts"]
            with suppress(StoreUnavailable):
                deleted_threads.note(*where, stray := posted["ts"])
        if stray:
            with suppress(ReplyRefused):  # An earlier attempt has deleted it.
                self.delete(stray)
            deleted_threads.note(*where)
        raise ReplyRefused("The thread has been deleted, so the reply would be in the channel.")

    def edit(self, id_: Any, part: Part) -> None:
        self._in_channel("chat_update", ts=id_, **blocks.fields_of(part))

    def delete(self, id_: Any) -> None:
        self._in_channel("chat_delete", ts=id_)

    def show_working(self, tool: str) -> bool:
        return self._set_status(_("is running %s…") % tool if tool else _("is working…"))

    def stop_working(self) -> None:
        self._set_status("")

    def _set_status(self, status: str) -> bool:
        if thread := self._address.thread_ts:
            where = {"channel_id": self._address.channel, "thread_ts": thread}
            self._call("assistant_threads_setStatus", status=blocks.escaped(status), **where)
        return bool(thread)

    def find(self, mark: str, since: float) -> Any:
        """Return the ``ts`` of the posted message that has this mark, or None.

        A distributed app gets one page a minute, so the cursor is kept for the next attempt.
        """
        store, key, thread = self.channel.store, f"chat_state:slack:{mark}", self._address.thread_ts
        method = "conversations_replies" if thread else "conversations_history"
        fields = {"oldest": f"{since - _CLOCK_SLACK:.6f}", "limit": 200, "ts": thread}
        while True:
            try:
                page = self._in_channel(method, cursor=store.get(key), **fields)
            except ReplyRefused:  # Without the history scopes, better to post twice than never.
                return None
            for message in page.get("messages", ()):
                if any(block.get("block_id") == mark for block in message.get("blocks", ())):
                    return message["ts"]
            if not (cursor := page.get("response_metadata", {}).get("next_cursor")):
                store.delete(key)
                return None
            store.set(key, cursor, _CURSOR_TTL)

    def download(self, file: File) -> Iterator[bytes]:
        url, client = file.reference, self._client
        if re.fullmatch(r"\w+", url):  # Of a file from another organization, only the id comes.
            url = self._call("files_info", file=url)["file"].get("url_private", "")
        scheme, host = urlsplit(client.base_url)[:2]
        own = f"files.{host}" if host in ("slack.com", "slack-gov.com") else host
        if not url.startswith(f"{scheme}://{own}/"):
            raise InvalidValue("The file is not on Slack's own file host, so it is not fetched.")
        headers = {"Authorization": f"Bearer {client.token}"}
        return fetch(url, headers, proxy=client.proxy, ssl=client.ssl)

    def _in_channel(self, method: str, **fields: Any) -> Any:
        return self._call(method, channel=self._address.channel, **fields)

    def _call(self, method: str, **fields: Any) -> Any:
        call = getattr(self._client, method)
        try:
            return call(**fields)
        except Exception as error:
            failure = to_chat_state_error(error)
        raise failure  # Outside the handler, since the SDK's error holds the request's headers.


def to_chat_state_error(error: Exception) -> ChatStateError:
    response: Any = getattr(error, "response", None)
    if not hasattr(response, "status_code"):
        return PlatformUnavailable(f"Slack did not answer: {type(error).__name__}.")
    status, code = response.status_code, str(response.get("error"))
    if status == 429 or code in ("ratelimited", "rate_limited"):
        return retry_later(response.headers.get("Retry-After"))
    if not re.fullmatch("[a-z_]+", code):
        return PlatformUnavailable(f"Slack answered with status {status}.")
    if status >= 500 or code in _TRANSIENT_ERRORS:
        return PlatformUnavailable(f"Slack failed: {code}.")
    return ReplyRefused(f"Slack refused the reply: {code}.")

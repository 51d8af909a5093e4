"""Calls to the Bot API. Its URLs hold the token, so no error of urllib's is passed on."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

from django.core.exceptions import ImproperlyConfigured

from chat_state.contrib.platforms import DOWNLOAD_CHUNK_SIZE, fetch, redact
from chat_state.exceptions import PlatformUnavailable, ReplyRefused, RetryLater


class ChatMoved(ReplyRefused):
    """The group has become a supergroup."""

    chat_id: int


class Client:
    """Calls the Bot API with one bot's token. ``api_url`` is for a Bot API server of your own."""

    def __init__(
        self, token: str, *, api_url: str = "https://api.telegram.org", timeout: float = 15
    ) -> None:
        if not re.fullmatch(r"\d+:[\w-]+", token := str(token).strip(), re.ASCII):
            raise ImproperlyConfigured("A Telegram token is BotFather's, such as '123:ABC-def'.")
        if not re.fullmatch(r"https?://\S+", api_url):
            raise ImproperlyConfigured("api_url must start with https:// or http://.")
        self._token, self._api_url, self._timeout = token, api_url.rstrip("/"), timeout

    def call(self, method: str, **fields: Any) -> Any:
        """Call any method of the Bot API, and return its result. Fields that are None are left out.

        It raises ``RetryLater``, ``PlatformUnavailable`` or ``ReplyRefused``, and retries nothing.
        """
        body = json.dumps({name: value for name, value in fields.items() if value is not None})
        answer = self._send(method, body.encode())
        if answer.get("ok"):
            return answer.get("result")
        status = answer.get("error_code", 500)
        reason = redact(str(answer.get("description"))).replace(self._token, "[token]")
        if status == 429:
            raise RetryLater(answer.get("parameters", {}).get("retry_after", 30))
        if status >= 500:
            raise PlatformUnavailable(f"Telegram failed at {method}: {reason}")
        if chat_id := answer.get("parameters", {}).get("migrate_to_chat_id"):
            moved = ChatMoved(f"Telegram refused {method}: {reason}")
            moved.chat_id = chat_id
            raise moved
        raise ReplyRefused(f"Telegram refused {method}: {reason}")

    def download(self, file_id: str) -> Iterator[bytes]:
        """A file's bytes in pieces, from this client's own server."""
        path = self.call("getFile", file_id=file_id).get("file_path", "")
        if Path(path).is_absolute():
            return self._read(Path(path))
        return fetch(f"{self._api_url}/file/bot{self._token}/{quote(path)}", {})

    def _read(self, path: Path) -> Iterator[bytes]:
        """Yield a file from disk, if it is in this bot's folder.

        A Bot API server that runs with ``--local`` gives such paths.
        """
        with suppress(OSError):  # Such an error has the path, and so the token.
            if {self._token, self._token.replace(":", "~")} & {*path.resolve().parts}:
                with path.open("rb") as file:
                    yield from iter(partial(file.read, DOWNLOAD_CHUNK_SIZE), b"")
                return
        raise ReplyRefused(
            "The file is not in this bot's folder of the Bot API server. Mount that folder here, "
            "under the same path."
        )

    def _send(self, method: str, body: bytes) -> Any:
        url = f"{self._api_url}/bot{self._token}/{method}"
        try:
            try:
                request = Request(url, body, {"Content-Type": "application/json"})
                response = urlopen(request, timeout=self._timeout)
            except HTTPError as refusal:
                response = refusal
            with response:
                return json.load(response)
        except (OSError, HTTPException, ValueError) as error:
            return {"description": type(error).__name__}

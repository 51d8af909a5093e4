"""Reads a file from a platform's own host. The request holds a token, so no error of urllib's is
passed on, and no redirect is followed.
"""

from collections.abc import Iterator, Mapping
from http.client import HTTPException
from ssl import SSLContext
from time import monotonic
from urllib.error import HTTPError
from urllib.request import HTTPRedirectHandler, HTTPSHandler, ProxyHandler, Request, build_opener

from chat_state.exceptions import ChatStateError, PlatformUnavailable, ReplyRefused, RetryLater

DOWNLOAD_CHUNK_SIZE = 64 * 1024
_SILENCE, _LONGEST = 30, 300


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *arguments: object) -> None:
        return None


def fetch(
    url: str, headers: Mapping[str, str], *, proxy: str | None = None, ssl: SSLContext | None = None
) -> Iterator[bytes]:
    """Download a file, and yield its bytes in pieces.

    No redirect is followed. A failure raises ``RetryLater``, ``PlatformUnavailable`` or
    ``ReplyRefused``.
    """
    proxies = ProxyHandler({"http": proxy, "https": proxy} if proxy else None)
    opener = build_opener(_NoRedirects, proxies, HTTPSHandler(context=ssl))
    deadline = monotonic() + _LONGEST
    failure: ChatStateError = PlatformUnavailable("The file's download was cut short.")
    try:
        with opener.open(Request(url, headers=dict(headers)), timeout=_SILENCE) as response:
            while (piece := response.read1(DOWNLOAD_CHUNK_SIZE)) and monotonic() < deadline:
                yield piece
            if not (piece or response.length):
                return
    except HTTPError as error:
        with error:
            failure = _as_ours(error.code, error.headers.get("Retry-After", ""))
    except (OSError, HTTPException, ValueError) as error:
        failure = PlatformUnavailable(f"The file's host did not answer: {type(error).__name__}.")
    raise failure


def retry_later(retry_after: object) -> RetryLater:
    """Return the error for a 429. It waits 30 seconds if ``Retry-After`` is not whole seconds."""
    seconds = str(retry_after)
    return RetryLater(int(seconds) if seconds.isdecimal() else 30)


def _as_ours(status: int, wait: str) -> ChatStateError:
    if status == 429:
        return retry_later(wait)
    if status >= 500:
        return PlatformUnavailable(f"The file's host answered with status {status}.")
    return ReplyRefused(f"The file is gone, or the bot may not read it: status {status}.")

"""Gives a model the images, PDFs and text files of a conversation, and names the other files."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

import chardet
from django.core.exceptions import ImproperlyConfigured

from chat_state import File, Thread
from chat_state.contrib._agents.dialect import Dialect, clip
from chat_state.exceptions import InvalidValue
from chat_state.process.user_code import call_user
from chat_state.runtime.replies.files import MAX_DOWNLOAD

_SENT_AS_BYTES = ("image/jpeg", "image/png", "image/gif", "image/webp", "application/pdf")
_NEVER_TEXT = ("audio/", "video/")
_MAX_FILES = 20
# What an image or a PDF counts for in a window, in characters.
_SIZE_OF_BYTES = 5000
_MOST_BYTES_A_CHARACTER = 4


class Reader:
    """Reads files for one request: at most 20, and as many bytes as one download. It blocks.

    ``room`` is how many characters they may take, and ``taken`` the files that it has already.
    """

    def __init__(
        self, thread: Thread, dialect: Dialect, room: int, taken: Sequence[File] = ()
    ) -> None:
        self._thread, self._dialect, self._room = thread, dialect, room
        self._bytes = max(0, MAX_DOWNLOAD - sum(file.size or 0 for file in taken))
        self._count = len(taken)

    def own(self, files: Sequence[File]) -> list[Any]:
        """Parts of a prompt, for the turn's own files. Text that does not fit is shortened."""
        return [part for file in files for part in self._parts(file, is_own=True)]

    def earlier(self, files: Sequence[File]) -> list[Any]:
        """The same for an earlier message's. One that does not fit whole is only named."""
        return [part for file in files for part in self._parts(file, is_own=False)]

    def _parts(self, file: File, *, is_own: bool) -> list[Any]:
        try:
            if self._count >= _MAX_FILES:
                raise InvalidValue(f"Only {_MAX_FILES} files are shown.")
            if not (is_own or file.reference):
                raise InvalidValue("It was not kept.")
            is_text = _kind(file) not in _SENT_AS_BYTES
            parts = self._as_text(file, is_own) if is_text else self._as_bytes(file, is_own)
        except (InvalidValue, ImproperlyConfigured) as error:
            return [self._dialect.text(f"[{_sent(file)}, which you cannot see. {error}]")]
        self._count += 1
        return parts

    def _as_bytes(self, file: File, is_own: bool) -> list[Any]:
        if not is_own:
            self._take_room(_SIZE_OF_BYTES)
        content = self._download(file)
        self._bytes -= len(content)
        encoded = self._dialect.file(file.name[:200], _kind(file), b64encode(content).decode())
        return [self._dialect.text(f"[They sent {file.name[:200]!r}.]"), encoded]

    def _as_text(self, file: File, is_own: bool) -> list[Any]:
        if _kind(file).startswith(_NEVER_TEXT):
            raise _unreadable()
        if not is_own and (file.size or 0) > self._room * _MOST_BYTES_A_CHARACTER:
            raise _no_room()
        text: str = call_user(_decoded, self._download(file))
        text = clip(text, max(self._room, 0)) if is_own else text
        self._take_room(min(len(text), self._room) if is_own else len(text))
        return [self._dialect.text(f"[{_sent(file)}. Its text follows.]\n{text}")]

    def _take_room(self, size: int) -> None:
        if size > self._room:
            raise _no_room()
        self._room -= size

    def _download(self, file: File) -> bytes:
        content: bytes = call_user(lambda: self._thread.download(file, limit=self._bytes))
        return content


def names(files: Sequence[File]) -> str:
    """For a history in plain text."""
    return "\n".join(f"[{_sent(file)}, which you cannot see.]" for file in files)


def _decoded(content: bytes) -> str:
    found = chardet.detect(content, prefer_superset=True, max_bytes=len(content) or 1)
    if found["encoding"] is None:
        raise _unreadable()
    return content.decode(found["encoding"], "replace")


def _kind(file: File) -> str:
    return file.media_type.partition(";")[0].strip().lower()[:100]


def _sent(file: File) -> str:
    return f"They sent {file.name[:200]!r} ({_kind(file)})"


def _unreadable() -> InvalidValue:
    return InvalidValue("Only text, images and PDFs are shown.")


def _no_room() -> InvalidValue:
    return InvalidValue("It no longer fits into what you are told of this conversation.")

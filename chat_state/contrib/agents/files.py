"""Gives a model the images, PDFs and text files of a conversation, and names the other files."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from typing import Any

import chardet
from django.core.exceptions import ImproperlyConfigured

from chat_state import File, Thread
from chat_state.contrib.agents.dialect import Dialect, clip
from chat_state.exceptions import InvalidValue, PlatformUnavailable, RetryLater
from chat_state.process.user_code import call_user
from chat_state.runtime.replies.files import MAX_DOWNLOAD

_SENT_AS_BYTES = ("image/jpeg", "image/png", "image/gif", "image/webp", "application/pdf")
_NEVER_TEXT = ("audio/", "video/", "application/zip", "application/vnd.openxmlformats")
_MAX_FILES = 20
# What an image or a PDF counts for in a window, in characters.
_SIZE_OF_BYTES = 5000
# With less room than this, an earlier file is not even downloaded.
_LEAST_ROOM = 1000
# After this many attempts, a turn no longer waits for the host of an earlier message's file.
_ATTEMPTS_FOR_EARLIER = 2


class FileReader:
    """Downloads files for one model request, and turns them into parts of a prompt.

    It reads at most 20 files, and in all as many bytes as one download may have. It blocks.
    """

    def __init__(self, thread: Thread, dialect: Dialect) -> None:
        self._thread, self._dialect = thread, dialect
        self._files_left, self._bytes_left = _MAX_FILES, MAX_DOWNLOAD
        self.room = 0
        """How many more characters the files may take. Text past that is cut."""

    def parts(
        self, files: Sequence[File], *, is_earlier: bool, mark: Callable[[str], str] = str
    ) -> list[Any]:
        """Return the prompt parts for these files. Each text goes through ``mark``.

        A file that cannot be shown is only named. ``is_earlier`` is False for the files of the
        message that is being answered.
        """
        found = (part for file in files for part in self._parts_or_name(file, is_earlier))
        return [self._dialect.text(mark(part)) if isinstance(part, str) else part for part in found]

    def _parts_or_name(self, file: File, is_earlier: bool) -> list[Any]:
        gives_up = is_earlier and self._thread.attempt > _ATTEMPTS_FOR_EARLIER
        outages = (PlatformUnavailable, RetryLater) if gives_up else ()
        try:
            return self._parts(file, is_earlier)
        except (InvalidValue, ImproperlyConfigured, *outages) as error:
            return [f"[{_describe(file)}, which you cannot see. {error}]"]

    def _parts(self, file: File, is_earlier: bool) -> list[Any]:
        if _kind(file).startswith(_NEVER_TEXT):
            raise _unreadable()
        if is_earlier and not file.reference:
            raise InvalidValue("It was not kept.")
        least = (
            _SIZE_OF_BYTES if _kind(file) in _SENT_AS_BYTES else min(_LEAST_ROOM, file.size or 1)
        )
        if is_earlier and self.room < least:
            raise InvalidValue("It no longer fits into what you are told of this conversation.")
        content = self._download(file)
        kind, text = call_user(_read, content, _kind(file))
        if text is not None:
            text = clip(text, max(self.room, 0))
            self.room -= len(text)
            return [f"[{_describe(file)}. Its text follows.]\n{text}"]
        self.room -= _SIZE_OF_BYTES * is_earlier
        encoded = self._dialect.file(file.name[:200], kind, b64encode(content).decode())
        return [f"[They sent {file.name[:200]!r}.]", encoded]

    def _download(self, file: File) -> bytes:
        if not self._files_left or (file.size or 0) > self._bytes_left:
            raise InvalidValue(f"You are shown {_MAX_FILES} files and 20 MiB at a time, at most.")
        self._files_left -= 1
        content: bytes = call_user(lambda: self._thread.download(file, limit=self._bytes_left))
        self._bytes_left -= len(content)
        return content


def names(files: Sequence[File]) -> str:
    """Return a line that names each file, for a history in plain text."""
    return "\n".join(f"[{_describe(file)}, which you cannot see.]" for file in files)


def _read(content: bytes, claimed: str) -> tuple[str, str | None]:
    """Return a file's media type, and its text unless the file is sent as bytes.

    The type is detected from the content first, since providers refuse a wrong one.
    """
    found = chardet.detect(content, prefer_superset=True, max_bytes=len(content) or 1)
    for kind in (found["mime_type"], claimed):
        if content and kind in _SENT_AS_BYTES:
            return kind, None
    if found["encoding"] is None:
        raise _unreadable()
    return claimed, content.decode(found["encoding"], "replace")


def _kind(file: File) -> str:
    return file.media_type.partition(";")[0].strip().lower()[:100]


def _describe(file: File) -> str:
    return f"They sent {file.name[:200]!r} ({_kind(file)})"


def _unreadable() -> InvalidValue:
    return InvalidValue("Only text, images and PDFs are shown.")

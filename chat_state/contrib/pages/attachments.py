"""The files of one chat's messages: how a client names them, and how a message gets them."""

import re
from base64 import b64decode
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import SEEK_END, BytesIO
from typing import IO, NamedTuple

from django.utils.http import content_disposition_header
from django.utils.translation import gettext as _

from chat_state import File, Message
from chat_state.contrib.pages.refusals import Refused
from chat_state.exceptions import InvalidValue, ReplyRefused
from chat_state.runtime.effects.entries import message_ref
from chat_state.runtime.events.fields import check_text
from chat_state.runtime.replies.files import MAX_DOWNLOAD
from chat_state.runtime.setup import Setup
from chat_state.stores.codec import readable
from chat_state.stores.records import Conversation, StoredFile

MAX_FILE, MAX_FILES = MAX_DOWNLOAD, 20
PICTURES = ("image/jpeg", "image/png", "image/gif", "image/webp", "image/avif")
"""The image types that can hold no script.

Any other type is sent as a download, so it is never a page.
"""
_STORED = "stored:"
_ROUTE = re.compile(r"/files/([0-9a-f]{40})")
_ROUTE_LENGTH = len("/files/") + 40
_MAX_NAME = 255


class Attachment(NamedTuple):
    """A file as a client has it."""

    url: str
    """The file's route, or from a client its content as a data: URL.

    It is empty if the file's bytes were not kept.
    """
    name: str | None = None
    media_type: str = ""
    size: int | None = None


class Attachments:
    """Stores and finds the files of one chat. ``address`` is the chat's route for uploads."""

    def __init__(self, setup: Setup, where: Conversation, actor: str, address: str) -> None:
        self._setup, self._files, self._where = setup, setup.storage.files, where
        self._actor, self._address = actor, address

    def shown(self, file: File) -> Attachment:
        id_ = _id_of(file)
        return Attachment(id_ and f"{self._address}/{id_}", file.name, file.media_type, file.size)

    def add(self, name: str | None, media_type: str | None, content: IO[bytes]) -> File:
        """Store a file that no message has yet."""
        if content.seek(0, SEEK_END) > MAX_FILE:
            raise file_too_large()
        name = check_text(name or "file")[:_MAX_NAME]
        media_type = check_text(media_type or "application/octet-stream")[:_MAX_NAME]
        if not (stored := self._files.add(self._where, self._actor, name, media_type, content)):
            raise _gone(name)
        return _public(stored)

    def open(self, id_: str) -> tuple[File, IO[bytes]]:
        """Return a file and its content.

        Raises ``FileNotFoundError`` unless the file's message is still there, or may yet come.
        """
        stored = self._files.get(self._where, id_)
        if not (stored and self._files.is_needed(stored, self._setup.rules.retention)):
            raise FileNotFoundError(id_)
        return _public(stored), self._files.read(stored)

    def for_message(self, message_id: str, given: Sequence[Attachment]) -> tuple[File, ...]:
        """Attach the given files to a message, storing those that came inline, and return them.

        Call this before the message is dispatched, and ``mark_sent`` after.
        """
        ref = message_ref(self._where, "web", message_id)
        found = [self._find(each, ref) for each in given]  # All are checked before any is stored.
        turn_id, files = self._where.turn_id("web", message_id), []
        for each, source in zip(given, found, strict=True):
            if isinstance(source, bytes):
                file = self.add(each.name, each.media_type, BytesIO(source))
            else:
                file = _public(source)
            stored = self._files.get(self._where, _id_of(file))
            if not (stored and self._files.attach(stored, turn_id, ref)):
                raise _gone(file.name)
            files.append(file)
        return tuple(files)

    def are_same(self, message_id: str, files: Sequence[File], given: Sequence[Attachment]) -> bool:
        """Whether a client has sent this message's own files again, by address or by content."""
        ref = message_ref(self._where, "web", message_id)
        found = (self._find(each, ref) for each in given)
        return len(files) == len(given) and all(map(self._is_same, files, found))

    def _is_same(self, file: File, found: StoredFile | bytes) -> bool:
        if not isinstance(found, bytes):
            return _id_of(file) == found.id
        with suppress(ReplyRefused):
            return file.size == len(found) and [*content_of(self._setup, self._where, file)] == [
                found
            ]
        return False

    def mark_sent(self, message: Message) -> None:
        if message.files:
            turn_id = self._where.turn_id("web", message.id)
            self._files.mark_sent([*map(_id_of, message.files)], turn_id)

    def _find(self, given: Attachment, ref: str) -> StoredFile | bytes:
        """Return the stored file that an attachment names, or the bytes of its data: URL.

        An address only names one of this chat's files. It is never fetched.
        """
        if route := _ROUTE.fullmatch(given.url[-_ROUTE_LENGTH:]):
            if not (stored := self._files.get(self._where, route[1])):
                raise _gone(given.name or _("The file"))
            if stored.message_ref not in ("", ref) and self._files.has_message(stored):
                reason = _("%s was sent with another message. Attach it again.")
                raise Refused(409, reason % _public(stored).name)
            return stored
        head, _comma, content = given.url.partition(",")
        if not (head.startswith("data:") and head.endswith(";base64")):
            raise InvalidValue(
                "A file's url must be what its upload to this chat gave, or a data: URL in base64. "
                "No address is fetched."
            )
        try:
            return b64decode(content, validate=True)
        except ValueError:
            raise InvalidValue("A file's content must be base64.") from None


def content_of(setup: Setup, where: Conversation, file: File) -> Iterable[bytes]:
    """Return a web file's bytes, for ``thread.download``.

    In a turn that format 3 has stored, the file's reference is its content.
    """
    if not (id_ := _id_of(file)):
        if not file.reference and file.size != 0:
            raise ReplyRefused("The file was not kept.")
        return [b64decode(file.reference)]
    try:
        if not (stored := setup.storage.files.get(where, id_)):
            raise FileNotFoundError(id_)
        with setup.storage.files.read(stored) as content:
            return [content.read()]
    except FileNotFoundError:
        raise ReplyRefused("The file has been deleted.") from None


def headers_for(file: File) -> dict[str, str]:
    """Return a download's headers, with which no browser runs anything in a user's file."""
    is_picture = file.media_type in PICTURES
    printable = "".join(char if char.isprintable() else "_" for char in file.name)
    return {
        "Content-Type": file.media_type if is_picture else "application/octet-stream",
        "Content-Disposition": str(content_disposition_header(not is_picture, printable)),
        "Content-Security-Policy": "sandbox; default-src 'none'",
        "Cross-Origin-Resource-Policy": "same-site",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "private, no-store",
    }


def file_too_large() -> Refused:
    return Refused(413, _("A file may have at most %s MiB.") % (MAX_FILE // 2**20))


def _id_of(file: File) -> str:
    return file.reference.removeprefix(_STORED) if file.reference.startswith(_STORED) else ""


def _public(stored: StoredFile) -> File:
    name, media_type = readable(stored.name), readable(stored.media_type)
    return File(name=name, media_type=media_type, size=stored.size, reference=_STORED + stored.id)


def _gone(name: str) -> Refused:
    return Refused(410, _("%s is no longer on the server. Attach it again.") % name[:_MAX_NAME])

"""Gives a model the images and PDFs of its turn, and names the other files."""

from base64 import b64encode
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from chat_state import File, Thread
from chat_state.contrib._agents.dialect import Dialect
from chat_state.exceptions import InvalidValue
from chat_state.runtime.replies.files import MAX_DOWNLOAD

_READABLE = ("image/jpeg", "image/png", "image/gif", "image/webp", "application/pdf")
_MAX_FILES = 20


async def content_of(thread: Thread, dialect: Dialect, files: list[File]) -> list[Any]:
    """Parts of a prompt. The files together have at most as many bytes as one download."""
    parts, room = [], MAX_DOWNLOAD
    for number, file in enumerate(files):
        name, kind = file.name[:200], file.media_type.partition(";")[0].strip().lower()[:100]
        try:
            if kind not in _READABLE or number >= _MAX_FILES:
                raise InvalidValue(f"Only {_MAX_FILES} images and PDFs are shown.")
            content = await thread.adownload(file, limit=room)
        except (InvalidValue, ImproperlyConfigured) as error:
            parts.append(
                dialect.text(f"[They sent {name!r} ({kind}), which you cannot see. {error}]")
            )
            continue
        room -= len(content)
        encoded = b64encode(content).decode()
        parts += [dialect.text(f"[They sent {name!r}.]"), dialect.file(name, kind, encoded)]
    return parts

"""The routes that take a file, and that give it back to its owner."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import IO

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponseBase, JsonResponse, StreamingHttpResponse
from django.utils.translation import gettext as _

from chat_state.contrib.pages import Refused, Visit, headers_for
from chat_state.contrib.web.ai_sdk import file_part
from chat_state.exceptions import InvalidValue

_PIECE = 256 * 1024


def upload(visit: Visit, name: str) -> HttpResponseBase:
    chat = visit.chat(name)
    chat.count_upload()
    sent = [file for _field, files in visit.request.FILES.lists() for file in files]
    if len(sent) != 1:
        raise InvalidValue("An upload is multipart/form-data with one file.")
    [file] = sent
    stored = chat.attachments.add(file.name, file.content_type, file)
    shown = chat.attachments.shown(stored)
    return JsonResponse(file_part(shown) | {"size": shown.size})


def download(visit: Visit, name: str, id_: str) -> HttpResponseBase:
    try:
        file, content = visit.chat(name).attachments.open(id_)
    except FileNotFoundError:
        raise Refused(404, _("This chat has no such file.")) from None
    headers = headers_for(file) | {"Content-Length": str(file.size)}
    return _Download(content, isinstance(visit.request, ASGIRequest), headers)


class _Download(StreamingHttpResponse):
    """Streams a file in pieces.

    Under ASGI, Django would read a whole ``FileResponse`` into memory.
    """

    def __init__(self, content: IO[bytes], is_asgi: bool, headers: dict[str, str]) -> None:
        self._file = content
        super().__init__(self._apieces() if is_asgi else self._pieces(), headers=headers)

    def _pieces(self) -> Iterator[bytes]:
        while piece := self._file.read(_PIECE):
            yield piece

    async def _apieces(self) -> AsyncIterator[bytes]:
        while piece := await asyncio.to_thread(self._file.read, _PIECE):
            yield piece

    def close(self) -> None:
        self._file.close()
        super().close()

"""Fetches a message's file through its conversation's outlet."""

from chat_state.exceptions import InvalidValue
from chat_state.runtime.events.message import File
from chat_state.runtime.outlet import Outlet, calling_platform
from chat_state.stores.arguments import check_count

# The most that Telegram gives a bot, and about the most that models take in one request.
MAX_DOWNLOAD = 20 * 1024 * 1024


def download(outlet: Outlet, file: File, limit: int) -> bytes:
    if not isinstance(file, File):
        raise InvalidValue(f"download takes one of message.files, not {type(file).__name__}.")
    too_large = InvalidValue(f"The file is larger than the limit of {limit:,} bytes.")
    if (file.size or 0) > check_count(limit, "limit", least=0):
        raise too_large
    content = bytearray()
    with calling_platform(outlet):
        for piece in outlet.download(file):
            content += piece
            if len(content) > limit:
                raise too_large
    return bytes(content)

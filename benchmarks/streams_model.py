"""OpenAI's Responses API on loopback, with one streamed answer. Run it with a port as argument.

It shares the machine with the server that is measured, so all of its bytes are made in advance.
"""

import asyncio
import json
import re
import sys
from contextlib import suppress
from typing import Any

from tests.support.models import USAGE, says

TOKENS, SECONDS = 300, 6.0
_WORDS = [f"word{number}{'.' if number % 10 == 9 else ''} " for number in range(TOKENS - 1)]
_PIECES = [*(word + "\n\n" * (at % 60 == 59) for at, word in enumerate(_WORDS)), "Done."]
ANSWER = "".join(_PIECES)


def _chunk(kind: str, **fields: Any) -> bytes:
    event = f"data: {json.dumps({'type': f'response.{kind}', **fields})}\n\n"
    return f"{len(event):x}\r\n{event}\r\n".encode()


_ITEM = says(ANSWER)
_WHERE = {"output_index": 0, "item_id": _ITEM["id"], "content_index": 0}
_RESPONSE = {"id": "resp_1", "object": "response", "created_at": 1, "model": "gpt-5.2"}
_START = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    + _chunk("created", response=_RESPONSE | {"output": [], "status": "in_progress"})
    + _chunk("output_item.added", item=_ITEM | {"content": []}, **_WHERE)
)
_DELTAS = [_chunk("output_text.delta", delta=piece, **_WHERE) for piece in _PIECES]
_WHOLE = _RESPONSE | {"output": [_ITEM], "status": "completed", "usage": USAGE}
_END = (
    _chunk("output_item.done", item=_ITEM, **_WHERE)
    + _chunk("completed", response=_WHOLE)
    + b"0\r\n\r\n"
)


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    loop = asyncio.get_running_loop()
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while length := re.search(
            rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n")
        ):
            await reader.readexactly(int(length[1]))
            writer.write(_START)
            started = loop.time()
            for number, delta in enumerate(_DELTAS, 1):
                await asyncio.sleep(started + number * SECONDS / TOKENS - loop.time())
                writer.write(delta)
            writer.write(_END)
        writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
    writer.close()


async def _main(port: int) -> None:
    server = await asyncio.start_server(_serve, "127.0.0.1", port, backlog=1000)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_main(int(sys.argv[1])))

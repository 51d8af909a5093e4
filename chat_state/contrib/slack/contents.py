"""All that a person put into a message: forwards, files and blocks, wherever Slack nests them."""

from collections.abc import Iterator
from typing import Any
from xml.sax.saxutils import unescape

from chat_state import File
from chat_state.contrib.platforms import parse, without
from chat_state.contrib.slack import shapes

# With this link, anyone can open the file.
_SECRETS = ("permalink_public",)


def text_of(post: shapes.Post) -> str:
    """Return a post's text, then its pasted tables, and then forwarded messages as quotes."""
    own = [each for each in post.attachments if not (_is_message(each) or "from_url" in each)]
    lines = [unescape(post.text or ""), *_table_rows([post.blocks, own])]
    for shared in filter(_is_message, post.attachments):
        text = unescape(shared["text"]) if isinstance(shared.get("text"), str) else ""
        lines += map(_quoted, filter(None, [text, *_table_rows(shared)]))
    return "\n".join(filter(None, lines))


def data_of(post: shapes.Post) -> dict[str, Any]:
    """The message's ``files``, ``attachments`` and ``blocks``."""
    files: dict[str | None, dict[str, Any]] = {}
    for found in _files([{"files": post.files}, post.blocks, post.attachments]):
        file = parse(shapes.File, found, "Slack").model_dump(exclude_none=True)
        key = file.get("id") or file.get("url_private")
        files[key] = file | files.get(key, {})
    nested = {"attachments": post.attachments, "blocks": post.blocks}
    return {"files": list(filter(None, files.values())), **without(_SECRETS, nested)}


def files_of(data: dict[str, Any]) -> tuple[File, ...]:
    """Return a message's files, from the data that ``data_of`` returned."""
    return tuple(
        File(
            name=file.get("name") or file.get("title") or "file",
            media_type=file.get("mimetype") or File.media_type,
            size=file.get("size"),
            reference=file.get("url_private_download")
            or file.get("url_private")
            or file.get("id", ""),
        )
        for file in data["files"]
    )


def _quoted(text: str) -> str:
    return "> " + text.replace("\n", "\n> ")


def _is_message(attachment: dict[str, Any]) -> bool:
    """Whether an attachment is a forwarded message. The others are previews of links."""
    return bool(attachment.get("is_share") or attachment.get("is_msg_unfurl"))


def _files(value: Any) -> Iterator[Any]:
    for each in _objects(value):
        yield from each.get("files") or ()
        if isinstance(file := each.get("slack_file") or each.get("file"), dict):
            yield {"url_private": file.get("url")} | file
        if id_ := each.get("file_id"):
            yield {"id": id_}


def _table_rows(value: Any) -> Iterator[str]:
    for table in (each for each in _objects(value) if each.get("type") == "table"):
        rows = table["rows"] if isinstance(table.get("rows"), list) else ()
        yield from (" | ".join(map(_cell_text, row)) for row in rows if isinstance(row, list))


def _cell_text(cell: Any) -> str:
    """Its words, or else an element's address, number, emoji or user."""
    names = ("text", "url", "value", "name", "user_id")
    return "".join(next((str(e[name]) for name in names if name in e), "") for e in _objects(cell))


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """Yield every object in this JSON, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from _objects(each)

"""Gives a model what the user's messages reply to, and keeps that out of the transcript."""

from collections.abc import Iterator, Sequence
from typing import Any

from chat_state import Message
from chat_state.contrib.agents import files
from chat_state.contrib.agents.dialect import Dialect, clip

_LABEL = "[The user's {} replies to this one, which may be someone else's.] "
# These stand around each text of a quote, so that it can be found after a framework has changed it.
_BEGINS, _ENDS = "[Quote begins]", "[Quote ends]"
_NOT_KEPT = "[A quote, which was not kept.]"


def contents(
    own: Sequence[Message], dialect: Dialect, reader: files.FileReader | None, size: int
) -> Iterator[Any]:
    """Yield, for each message, its quote as the content of a message, or None if it has none.

    Each quote's text is cut to ``size``, and the quotes' files share as much again. With no
    ``reader``, the files are only named.
    """
    if reader:
        reader.room = size
    for number, message in enumerate(own, 1):
        if not (quote := message.quote):
            yield None
            continue
        which = f"message {number} of the last {len(own)}" if own[1:] else "last message"
        names = "" if reader else files.names(quote.files)
        text = _LABEL.format(which) + _marked(f"{clip(quote.text, size)}\n{names}".strip())
        parts = reader.parts(quote.files, is_earlier=False, mark=_marked) if reader else []
        yield [dialect.text(text), *parts] if parts else text


def removed_from(value: Any) -> Any:
    """Return JSON, such as a framework's messages, with a remark in each quote's place."""
    if isinstance(value, dict):
        return {key: removed_from(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(removed_from, value)]
    if not (isinstance(value, str) and (_BEGINS in value or _ENDS in value)):
        return value
    # A framework that shortens a text may have cut either mark off.
    before = value.partition(_BEGINS)[0] if _BEGINS in value else ""
    after = value.rpartition(_ENDS)[2] if _ENDS in value else ""
    return before + _NOT_KEPT + after


def _marked(text: str) -> str:
    return f"{_BEGINS}\n{text}\n{_ENDS}"

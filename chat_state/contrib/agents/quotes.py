"""Gives a model what the user's messages reply to, and keeps that out of the transcript."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from chat_state import File, Message
from chat_state.contrib.agents import files
from chat_state.contrib.agents.dialect import Dialect, clip, encodable

_CARRIED = "quotes"
_LABEL = "[The user's message {!r} replies to the following one, which may be someone else's.]\n"
_NOT_KEPT = "[A quoted message, which was not kept.]"
_START_OF_REPLY = 60


class Quotes:
    """The quotes of one run's messages. An approval carries them to the turn that goes on."""

    def __init__(
        self, dialect: Dialect, own: Sequence[Message], carried: Mapping[str, Any], size: int
    ) -> None:
        """Each quote's text is cut to ``size``, and the quotes' files share as much again."""
        self._dialect, self._size = dialect, size
        self._quotes: list[dict[str, Any]] = carried.get(_CARRIED) or [
            {
                "text": _LABEL.format(each.text[:_START_OF_REPLY]) + clip(each.quote.text, size),
                "files": [*map(vars, each.quote.files)],
            }
            for each in own
            if each.quote
        ]
        self._texts: set[str] = set()
        """The texts that the model has been given."""

    def __bool__(self) -> bool:
        return bool(self._quotes)

    def to_carry(self) -> dict[str, Any]:
        return {_CARRIED: self._quotes} if self._quotes else {}

    def messages(self, reader: files.FileReader | None) -> list[Any]:
        """Return a message for each quote. With no ``reader``, its files are only named."""
        if reader:
            reader.room = self._size
        contents = [encodable(self._content(quote, reader)) for quote in self._quotes]
        self._texts.update(text for text in _strings(contents) if text.startswith("["))
        return [self._dialect.message("user", content) for content in contents]

    def removed_from(self, value: Any) -> Any:
        """Return JSON, such as a framework's messages, with a remark in each quote's place."""
        longest_first = sorted(self._texts, key=len, reverse=True)
        return _replaced(value, longest_first) if longest_first else value

    def _content(self, quote: Mapping[str, Any], reader: files.FileReader | None) -> Any:
        if not (sent := [File(**fields) for fields in quote["files"]]):
            return quote["text"]
        if reader is None:
            return f"{quote['text']}\n{files.names(sent)}"
        return [self._dialect.text(quote["text"]), *reader.parts(sent, is_earlier=False)]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _replaced(value: Any, texts: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(each, texts) for key, each in value.items()}
    if isinstance(value, list):
        return [_replaced(each, texts) for each in value]
    for text in texts if isinstance(value, str) else ():
        value = value.replace(text, _NOT_KEPT)
    return value

"""What a reply says: while it is written, and once it is whole."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Generator, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from chat_state.exceptions import InvalidValue
from chat_state.process.user_code import call_user
from chat_state.runtime.events.fields import check_text
from chat_state.runtime.outlet import Button
from chat_state.runtime.parts import Card, Placed, Reasoning, ReplyPart, Source, ToolCall, read_all
from chat_state.runtime.replies import markdown
from chat_state.runtime.replies.part_list import PartList

Content: TypeAlias = str | Iterable[str | ReplyPart] | AsyncIterable[str | ReplyPart]
Names: TypeAlias = Mapping[str, str] | None

# A model that never stops would else fill the chat for hours.
MAX_LENGTH = 100_000
_END = object()


class PlainText(str):
    """Text that is shown literally even with ``markdown=True``, as a call to approve must be."""

    __slots__ = ()


class Draft(NamedTuple):
    text: str = ""
    is_markdown: bool = False
    parts: tuple[Placed, ...] = ()
    buttons: tuple[Button, ...] = ()
    """Empty until the reply is complete."""
    author: str = ""
    """The person who has written it, if one has."""

    @property
    def signed_text(self) -> str:
        """The text with its author's name in front, for a client that cannot show an author."""
        if not self.author:
            return self.text
        name = (
            f"**{markdown.escape(self.author)}:**\n\n" if self.is_markdown else f"{self.author}: "
        )
        return name + self.text

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.parts)

    @property
    def says_something(self) -> bool:
        """Whether it has more than tool calls and reasoning."""
        return bool(self.text.strip() or self.cards or self.sources)

    @property
    def calls(self) -> list[ToolCall]:
        return [each.part for each in self.parts if isinstance(each.part, ToolCall)]

    @property
    def cards(self) -> list[Card]:
        return [each.part for each in self.parts if isinstance(each.part, Card)]

    @property
    def sources(self) -> list[Source]:
        return [each.part for each in self.parts if isinstance(each.part, Source)]

    @property
    def reasoning(self) -> str:
        return "\n\n".join(p.part.text for p in self.parts if isinstance(p.part, Reasoning))

    @property
    def text_until_last_call(self) -> str:
        """The text before the last tool call. An agent's request for approval is all the rest."""
        places = [each.at for each in self.parts if isinstance(each.part, ToolCall)]
        return self.text[: places[-1]] if places else ""

    def before_question(self) -> "Draft":
        """Return the draft without an agent's question to its user.

        The user can answer only once the reply is complete.
        """
        if not (waiting := [call for call in self.calls if call.state == "waiting"]):
            return self
        hidden = [call for call in waiting if call.is_in_browser]
        parts = tuple(each for each in self.parts if each.part not in hidden)
        return self._replace(text=self.text_until_last_call, parts=parts)

    def fields(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "is_markdown": self.is_markdown,
            "parts": [each.fields() for each in self.parts],
            "choices": [button.choice for button in self.buttons],
            "labels": {button.choice: button.label for button in self.buttons},
            "tokens": [button.token for button in self.buttons],
        } | ({"author": self.author} if self.author else {})

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Draft":
        tokens = dict(zip(stored["choices"], stored["tokens"], strict=False))
        buttons = buttons_of(tokens, stored["labels"])
        is_markdown, author = stored.get("is_markdown", False), stored.get("author", "")
        return cls(stored["text"], is_markdown, read_all(stored), buttons, author)


def buttons_of(tokens: Names, labels: Names) -> tuple[Button, ...]:
    if not isinstance(tokens, Mapping | None):
        raise InvalidValue("buttons must be {choice: token}, as thread.approval returns it.")
    named = (tokens or {}).items()
    return tuple(Button(c, str((labels or {}).get(c, c)), token) for c, token in named)


class Listener:
    """Is told of each new piece of a ``LiveReply``, by either method. This base ignores them."""

    def changed(self) -> None:
        pass

    async def achanged(self) -> None:
        pass


class LiveReply(ABC):
    """A reply that is written over time."""

    is_replayed = False
    """Whether a rerun must run ``write`` again for its side effects, though the text is known."""
    buttons: Names = None

    @abstractmethod
    def write(self, listener: Listener) -> None:
        """Write the whole reply, and tell the listener of each piece."""

    @abstractmethod
    def draft(self) -> Draft:
        """Return the reply as far as it is written. Safe to call from any thread."""

    @abstractmethod
    def show(self, part: ReplyPart) -> None:
        """Add a part at the end of the reply so far. Safe to call from any thread."""


class IteratorReply(LiveReply):
    """A reply that is read from a sync or async iterator of strings and parts."""

    def __init__(self, chunks: object, is_markdown: bool) -> None:
        if not isinstance(chunks, Iterable | AsyncIterable):
            raise _not_text(chunks)
        self._chunks, self._is_markdown, self._text = chunks, is_markdown, list[str]()
        self._length, self._parts = 0, PartList()

    def write(self, listener: Listener) -> None:
        if isinstance(self._chunks, AsyncIterable):
            call_user(self._awrite, self._chunks, listener)
            return
        iterator = iter(self._chunks)
        while (chunk := call_user(next, iterator, _END)) is not _END:
            try:
                self._take(chunk)
                listener.changed()
            except Exception:
                if isinstance(iterator, Generator):  # Its ``finally`` may have usage to record.
                    call_user(iterator.close)
                raise

    async def _awrite(self, chunks: AsyncIterable[object], listener: Listener) -> None:
        async for chunk in chunks:
            self._take(chunk)
            await listener.achanged()

    def _take(self, chunk: object) -> None:
        if isinstance(chunk, str):
            self._length += len(chunk)
            check_length(self._length)
            self._text.append(chunk)
        elif isinstance(chunk, ReplyPart):
            self.show(chunk)
        else:
            raise _not_text(chunk)

    def show(self, part: ReplyPart) -> None:
        self._parts.add(part, len(self._words()))

    def draft(self) -> Draft:
        parts = self._parts.placed  # First, so that none lies past the end of the text.
        return Draft(self._words(), self._is_markdown, parts)

    def _words(self) -> str:
        text = check_text("".join(self._text))
        is_half_an_emoji = "\ud800" <= text[-1:] <= "\udbff"
        return text[:-1] if is_half_an_emoji else text


def check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise InvalidValue(f"A reply may have at most {MAX_LENGTH:,} characters.")


def _not_text(value: object) -> InvalidValue:
    return InvalidValue(
        "A reply is a string or a stream of strings, which may also yield Reasoning, Source, Card "
        f"and ToolCall. It is not {type(value).__name__}."
    )

"""What a reply says: while it is written, and once it is whole."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from chat_state.exceptions import InvalidValue
from chat_state.process.user_code import call_user
from chat_state.runtime.events.fields import check_text
from chat_state.runtime.outlet import Button

Content: TypeAlias = str | Iterable[str] | AsyncIterable[str]
Names: TypeAlias = Mapping[str, str] | None

# A model that never stops would else fill the chat for hours.
MAX_LENGTH = 100_000
_END = object()


class PlainText(str):
    """It is shown as it is even with ``markdown=True``, as a call that needs approval must be."""

    __slots__ = ()


class ToolUse(NamedTuple):
    id: str
    name: str
    input: Any
    at: int
    """How many characters of the text come before it."""
    state: Literal["running", "waiting", "done", "denied"] = "running"
    output: Any = None


class Thought(NamedTuple):
    """A stretch of the model's reasoning. Only a web page can show it."""

    text: str
    at: int
    """How many characters of the reply's text come before it."""
    after: str
    """The id of the last tool call before it, if any."""


class Draft(NamedTuple):
    text: str = ""
    is_markdown: bool = False
    tools: tuple[ToolUse, ...] = ()
    buttons: tuple[Button, ...] = ()
    """Only a whole reply has them."""
    reasoning: tuple[Thought, ...] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.tools or self.reasoning)

    def before_question(self) -> "Draft":
        """Without an agent's request for approval, which is shown only with its buttons."""
        if any(tool.state == "waiting" for tool in self.tools):
            return self._replace(text=self.text[: self.tools[-1].at])
        return self

    def fields(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "is_markdown": self.is_markdown,
            "tools": self.tools,
            "reasoning": self.reasoning,
            "choices": [button.choice for button in self.buttons],
            "labels": {button.choice: button.label for button in self.buttons},
            "tokens": [button.token for button in self.buttons],
        }

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Draft":
        tokens = dict(zip(stored["choices"], stored["tokens"], strict=False))
        tools = tuple(ToolUse(*tool) for tool in stored.get("tools", ()))
        buttons = buttons_of(tokens, stored["labels"])
        reasoning = tuple(Thought(*thought) for thought in stored.get("reasoning", ()))
        return cls(stored["text"], stored.get("is_markdown", False), tools, buttons, reasoning)


def buttons_of(tokens: Names, labels: Names) -> tuple[Button, ...]:
    if not isinstance(tokens, Mapping | None):
        raise InvalidValue("buttons must be {choice: token}, as thread.approval returns it.")
    named = (tokens or {}).items()
    return tuple(Button(c, str((labels or {}).get(c, c)), token) for c, token in named)


class Listener:
    """A source tells it of each piece, by one of these two calls. This base ignores them."""

    def changed(self) -> None:
        pass

    async def achanged(self) -> None:
        pass


class Source(ABC):
    """A reply that is written over time."""

    is_replayed = False
    """Whether a rerun must write it again, though its text is known, for what else that does."""
    buttons: Names = None

    @abstractmethod
    def write(self, listener: Listener) -> None:
        """Write all of it, and tell the listener of each piece."""

    @abstractmethod
    def draft(self) -> Draft:
        """What there is so far. Any thread may ask."""


class Chunks(Source):
    """An iterator of strings, sync or async."""

    def __init__(self, chunks: object, is_markdown: bool) -> None:
        if not isinstance(chunks, Iterable | AsyncIterable):
            raise _not_text(chunks)
        self._chunks, self._is_markdown, self._text = chunks, is_markdown, list[str]()
        self._length = 0

    def write(self, listener: Listener) -> None:
        if isinstance(self._chunks, AsyncIterable):
            call_user(self._awrite, self._chunks, listener)
            return
        iterator = iter(self._chunks)
        while (chunk := call_user(next, iterator, _END)) is not _END:
            self._take(chunk)
            listener.changed()

    async def _awrite(self, chunks: AsyncIterable[object], listener: Listener) -> None:
        async for chunk in chunks:
            self._take(chunk)
            await listener.achanged()

    def _take(self, chunk: object) -> None:
        if not isinstance(chunk, str):
            raise _not_text(chunk)
        self._length += len(chunk)
        check_length(self._length)
        self._text.append(chunk)

    def draft(self) -> Draft:
        text = check_text("".join(self._text))
        is_half_an_emoji = "\ud800" <= text[-1:] <= "\udbff"
        return Draft(text[:-1] if is_half_an_emoji else text, self._is_markdown)


def check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise InvalidValue(f"A reply may have at most {MAX_LENGTH:,} characters.")


def _not_text(value: object) -> InvalidValue:
    return InvalidValue(f"A reply is a string or a stream of strings, not {type(value).__name__}.")

"""What the shared code needs to know of a framework. Its messages are always JSON here."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from chat_state.contrib.agents.reply import Call
from chat_state.stores.codec import dump
from chat_state.stores.records import EMPTY

DENIED = "This call was not approved, so it did not run."


class Asked(NamedTuple):
    """A call in a model's response."""

    id: str
    call: Call
    native: Any
    may_stay_open: bool = False
    """Whether the provider takes it without a result."""


class Result(NamedTuple):
    """What the model is told of a call."""

    id: str
    value: Any
    fields: Mapping[str, Any] = EMPTY
    """What else the framework's form of it has. They go when ``value`` is shortened."""

    @property
    def has_failed(self) -> bool:
        return self.fields.get("outcome") in ("failed", "retried")

    @property
    def is_denied(self) -> bool:
        return isinstance(self.value, str) and DENIED in self.value[:300]


class Dialect(ABC):
    """A framework's messages and errors."""

    name: str
    """It is stored with the messages, so it can never change."""
    final_errors: tuple[type[Exception], ...] = ()
    """Those that a rerun would meet again, such as a usage limit."""
    guard_errors: tuple[type[Exception], ...] = ()
    """Those that object to what was said."""
    stop_errors: tuple[type[Exception], ...] = ()
    """Those that want the running tools cancelled."""
    misfit_errors: tuple[type[Exception], ...] = ()
    """Those for a call that no tool takes."""

    @abstractmethod
    def is_prompt(self, message: Any) -> bool:
        """Whether it is a user's."""

    def has_summary(self, message: Any) -> bool:
        """Whether it holds a compaction of the messages before it."""
        return False

    @abstractmethod
    def said(self, role: str, content: Any) -> Any:
        """The message of a "user" or the "assistant"."""

    @abstractmethod
    def text(self, words: str) -> Any:
        """A part of a user's content."""

    @abstractmethod
    def file(self, name: str, media_type: str, base64: str) -> Any:
        """The same for an image or a PDF."""

    @abstractmethod
    def words_in(self, response: Any) -> str:
        """What a model's message says to the user."""

    def thoughts_in(self, response: Any) -> list[str]:
        """The readable parts of the reasoning in a model's message."""
        return []

    def sources_in(self, response: Any) -> list[tuple[str, str]]:
        """The address and the title of each web page that a model's message cites."""
        return []

    @abstractmethod
    def split(self, message: Any) -> Iterator[Any]:
        """Each ``Result`` in a message, and then what is left of it for a later turn, if any.

        Files are only named in these, and the agent's instructions are gone.
        """

    @abstractmethod
    def calls_in(self, message: Any) -> list[Asked]:
        """The calls in a message that need a result."""

    @abstractmethod
    def answers(self, results: list[tuple[Asked, Result]]) -> list[Any]:
        """The messages that give these results."""

    @abstractmethod
    def named(self, content: Any) -> Any:
        """A prompt's or a result's content, with a name in the place of each file."""

    def parts(self, messages: list[Any]) -> list[Any]:
        """All that ``split`` gives for these messages."""
        return [part for message in messages for part in self.split(message)]

    def tool_record_of_0_2(self, stored: Any) -> dict[str, Any]:
        """From a tool's step as that release stored it."""
        return {"result": stored}

    def joined(self, messages: list[Any]) -> list[Any]:
        """A history as the framework can send it."""
        return messages


def file_name(kind: str, address: str | None = None) -> str:
    """Of a link only the last part is shown, since the rest may be a secret."""
    is_inline = not address or address.startswith("data:")
    name = "" if is_inline else urlsplit(address or "").path.rpartition("/")[2][-100:]
    return f"[{f'{kind} {name}'.strip()}, not attached here]"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dump(value)


def clip(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return f"{text[:length]}\n[Shortened. It had {len(text):,} characters.]"


def encodable(value: Any) -> Any:
    """JSON with "?" for each half of an emoji, which no API takes."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {encodable(key): encodable(each) for key, each in value.items()}
    return [*map(encodable, value)] if isinstance(value, list) else value

"""What the shared code needs to know of a framework. Its messages are always JSON here."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from chat_state.contrib.agents.reply import Call
from chat_state.stores.codec import dump
from chat_state.stores.records import EMPTY

DENIED = "This call was not approved, so it did not run."


class RequestedCall(NamedTuple):
    """A tool call in a model's response. ``native`` is the framework's own form of it."""

    id: str
    call: Call
    native: Any
    may_stay_open: bool = False
    """Whether the provider accepts a history in which this call has no result."""


class Result(NamedTuple):
    """The result of a tool call, as the model is told it."""

    id: str
    value: Any
    fields: Mapping[str, Any] = EMPTY
    """The framework's other fields of the result. They are dropped when ``value`` is shortened."""

    @property
    def has_failed(self) -> bool:
        """Whether the tool failed, or asked the model to try again."""
        return self.fields.get("outcome") in ("failed", "retried")

    @property
    def is_denied(self) -> bool:
        """Whether the result says that the call was not approved."""
        return isinstance(self.value, str) and DENIED in self.value[:300]


class Dialect(ABC):
    """Reads and builds one framework's messages, and classifies its errors."""

    name: str
    """The framework's name. It is stored with the messages, so it can never change."""
    final_errors: tuple[type[Exception], ...] = ()
    """The errors that a rerun would meet again, such as a usage limit."""
    guard_errors: tuple[type[Exception], ...] = ()
    """The errors that object to what was said, such as a guardrail's or a model's refusal."""
    stop_errors: tuple[type[Exception], ...] = ()
    """The errors after which running tools are cancelled, and not waited for."""
    invalid_call_errors: tuple[type[Exception], ...] = ()
    """The errors for a call that no tool accepts."""

    @abstractmethod
    def is_prompt(self, message: Any) -> bool:
        """Whether the message is a user's."""

    def without_summary(self, message: Any) -> Any:
        """Return the message without its compaction of earlier ones. None if nothing is left."""
        return message

    def has_summary(self, message: Any) -> bool:
        """Whether the message holds a compaction of the messages before it."""
        return bool(self.without_summary(message) != message)

    @abstractmethod
    def message(self, role: str, content: Any) -> Any:
        """Build a message with this content. ``role`` is "user" or "assistant"."""

    def with_id(self, message: Any, id_: str) -> Any:
        """Give a user's message the id by which ``Notes`` knows it, if messages have ids."""
        return message

    @abstractmethod
    def text(self, words: str) -> Any:
        """Build a text part for the content of a user's message."""

    @abstractmethod
    def file(self, name: str, media_type: str, base64: str) -> Any:
        """Build an image or PDF part for the content of a user's message."""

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
        """Yield each ``Result`` in a message, then any rest of it that later turns need.

        In what is yielded, files are replaced by their names, and the agent's instructions are left
        out.
        """

    @abstractmethod
    def calls_in(self, message: Any) -> list[RequestedCall]:
        """The calls in a message that need a result."""

    @abstractmethod
    def result_messages(self, results: list[tuple[RequestedCall, Result]]) -> list[Any]:
        """Build the messages that give the model these results, each paired with its call."""

    @abstractmethod
    def with_file_names(self, content: Any) -> Any:
        """A prompt's or a result's content, with a name in the place of each file."""

    def parts(self, messages: list[Any]) -> list[Any]:
        """Return all that ``split`` yields for these messages, as one list."""
        return [part for message in messages for part in self.split(message)]

    def tool_record_of_0_2(self, stored: Any) -> dict[str, Any]:
        """Convert a tool's step, as release 0.2 stored it, to a ``Record``."""
        return {"result": stored}

    def prepare_history(self, messages: list[Any]) -> list[Any]:
        """Make a history's messages fit for the framework to send.

        By default they are unchanged.
        """
        return messages


def file_name(kind: str, address: str | None = None) -> str:
    """Return the placeholder text for a file that is not sent to the model.

    Of a link only the last part is shown, since the rest may be a secret.
    """
    is_inline = not address or address.startswith("data:")
    name = "" if is_inline else urlsplit(address or "").path.rpartition("/")[2][-100:]
    return f"[{f'{kind} {name}'.strip()}, not attached here]"


def as_text(value: Any) -> str:
    """Return a string as it is, and any other value as JSON text."""
    return value if isinstance(value, str) else dump(value)


def clip(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return f"{text[:length]}\n[Shortened. It had {len(text):,} characters.]"


def encodable(value: Any) -> Any:
    """Return JSON with "?" for each lone surrogate (half of an emoji), which no API accepts."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {encodable(key): encodable(each) for key, each in value.items()}
    return [*map(encodable, value)] if isinstance(value, list) else value

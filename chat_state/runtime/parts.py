"""What a reply may have beside its text, and how that is stored."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from chat_state.exceptions import InvalidValue
from chat_state.runtime.events.fields import check_text, identifier
from chat_state.stores.codec import decode, encode

_ADDRESS = re.compile(r"(https?://[^/?#\s]|/(?![/\\]))\S*", re.IGNORECASE)
_MAX_ADDRESS = 8000
_CARD_NAME = re.compile(r"[A-Za-z][\w-]{0,63}", re.ASCII)
# The web protocols have parts of ours under these names.
_OUR_CARDS = ("buttons", "source")
CallState: TypeAlias = Literal["running", "waiting", "done", "failed", "denied", "stopped"]


@dataclass(frozen=True)
class Reasoning:
    """Some of a model's reasoning. Only a web page shows it, and only with ``show_reasoning``."""

    text: str

    def __post_init__(self) -> None:
        vars(self).update(text=check_text(self.text))


@dataclass(frozen=True)
class Source:
    """A page that the answer draws on. Its ``url`` is http or https, or a path on your site."""

    url: str
    title: str = ""

    def __post_init__(self) -> None:
        url = check_text(self.url).strip().replace(" ", "%20")
        if len(url) > _MAX_ADDRESS or not (_ADDRESS.fullmatch(url) and url.isprintable()):
            raise InvalidValue(
                "A source's url starts with https://, http:// or one slash, and has at most "
                f"{_MAX_ADDRESS:,} characters. This is {url[:100]!r}."
            )
        vars(self).update(url=url, title=" ".join(check_text(self.title or "").split()))


@dataclass(frozen=True)
class Card:
    """JSON for the page's own renderer of this ``name``. Where there is none, ``text`` is shown.

    A later card of the same answer replaces it, if it has the same ``name`` and ``id``.
    """

    name: str
    data: Any
    _: KW_ONLY
    id: str | None = None
    text: str = ""

    def __post_init__(self) -> None:
        name = check_text(self.name)
        if not _CARD_NAME.fullmatch(name) or name in _OUR_CARDS:
            raise InvalidValue(
                "A card's name is a letter and up to 63 letters, digits, hyphens or underscores, "
                f"and not {' or '.join(map(repr, _OUR_CARDS))}. This is {name[:100]!r}."
            )
        id_ = None if self.id is None else identifier(self.id, "Card.id")
        vars(self).update(data=_copy(self.data), id=id_, text=check_text(self.text))


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool. Give it again under the same ``id``, with its ``result`` or ``error``."""

    id: str
    name: str
    arguments: Any = None
    _: KW_ONLY
    result: Any = None
    error: str | None = None
    state: CallState = "running"
    """A ``result`` makes it "done", and an ``error`` "failed"."""
    is_in_browser: bool = False
    """Whether it is one of an agent's ``client_tools``."""

    def __post_init__(self) -> None:
        if self.state not in (states := get_args(CallState)):
            raise InvalidValue(f"ToolCall.state is one of {states}, not {self.state!r}.")
        error = None if self.error is None else check_text(self.error)
        state = self.state if self.result is None else "done"
        vars(self).update(
            id=identifier(self.id, "ToolCall.id"),
            name=identifier(self.name, "ToolCall.name"),
            error=error,
            state=state if error is None else "failed",
        )


def _copy(value: object) -> Any:
    return decode(encode(value))


ReplyPart: TypeAlias = Reasoning | Source | Card | ToolCall
_KINDS: dict[str, type[ReplyPart]] = {kind.__name__: kind for kind in get_args(ReplyPart)}


def key_of(part: ReplyPart) -> str:
    """Return the key under which a later part replaces this one, or "" if none can."""
    match part:
        case ToolCall():
            return f"call {part.id}"
        case Source():
            return f"source {part.url}"
        case Card() if part.id is not None:
            return f"card {part.name} {part.id}"
    return ""


class Placed(NamedTuple):
    """A part, with its key and its position in the reply's text."""

    key: str
    """The result of ``key_of``, or else the part's number in the reply."""
    at: int
    """How many characters of the reply's text come before it."""
    part: ReplyPart

    def fields(self) -> dict[str, Any]:
        return {"key": self.key, "at": self.at, **fields_of(self.part)}

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Placed":
        return cls(stored["key"], stored["at"], read_part(stored))

    def hides_result_of(self, other: "Placed") -> bool:
        """Whether this shows a call as running that is done, as a stream that was cut short may."""
        own, done = self.part, other.part
        if not (isinstance(own, ToolCall) and isinstance(done, ToolCall)):
            return False
        return (own.name, own.state, done.state) == (done.name, "running", "done")


def fields_of(part: ReplyPart) -> dict[str, Any]:
    name = next(name for name, kind in _KINDS.items() if isinstance(part, kind))
    return {"type": name, "fields": dict(vars(part))}


def read_part(stored: Mapping[str, Any]) -> ReplyPart:
    return _KINDS[stored["type"]](**stored["fields"])


def read_all(reply: Mapping[str, Any]) -> tuple[Placed, ...]:
    """The parts of a stored reply. Format 3 has only calls, each as a list under "tools"."""
    old_calls = (
        (at, ToolCall(id_, name, arguments, result=result, state=state))
        for id_, name, arguments, at, state, result in reply.get("tools", ())
    )
    return (
        *(Placed(key_of(call), at, call) for at, call in old_calls),
        *map(Placed.read, reply.get("parts", ())),
    )


def in_order(text: str, parts: Iterable[Placed]) -> Iterator[tuple[int, str] | Placed]:
    """Yield the parts in order, and the text between them as ``(start, text)`` pairs."""
    start = 0
    for each in parts:
        if text[start : each.at]:
            yield start, text[start : each.at]
        yield each
        start = max(start, each.at)
    if text[start:]:
        yield start, text[start:]

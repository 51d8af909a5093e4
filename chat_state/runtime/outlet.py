"""``Outlet``: what a platform does for a reply. A channel finds one by the conversation's key."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any, ClassVar, Literal, NamedTuple

from django.conf import settings
from django.urls import get_resolver

from chat_state.exceptions import InvalidValue, PlatformUnavailable, ReplyRefused, RetryLater
from chat_state.runtime.events.message import File
from chat_state.runtime.retry import calling
from chat_state.stores.records import WEB

PLATFORM_ERRORS = (PlatformUnavailable, ReplyRefused, RetryLater)
MAX_LABEL = 75
CallKind = Literal["post", "edit", "preview"]


class Span(NamedTuple):
    """A stretch of text in one style."""

    text: str
    styles: tuple[str, ...] = ()
    """Of "bold", "italic", "strike" and "code"."""
    link: str = ""
    block: str = ""
    """It is "quote", "code", or empty."""
    language: str = ""


class Button(NamedTuple):
    """To press it, dispatch a ``Click`` with its token."""

    choice: str
    label: str
    token: str


class Part(NamedTuple):
    """One message of a reply."""

    spans: tuple[Span, ...]
    buttons: tuple[Button, ...] = ()
    note: str = ""
    """A line to show under the text: an approval's outcome, or the tool that is running."""
    mark: str = ""
    """Names the message, and is the same on every attempt. Use it as an idempotency key."""

    @property
    def text(self) -> str:
        """Its plain text, with each link's address after the link's words."""
        links = groupby(self.spans, lambda span: span.link)
        return "".join(_with_address("".join(s.text for s in spans), link) for link, spans in links)

    @property
    def has_markup(self) -> bool:
        """Whether any span has a style."""
        return any(span != Span(span.text) for span in self.spans)

    def plain(self) -> "Part":
        """The same message with no styles."""
        return self._replace(spans=(Span(self.text),))


def _with_address(words: str, link: str) -> str:
    return words if link in ("", words, f"mailto:{words}") else f"{words} ({link})"


class Outlet(ABC):
    """One conversation on one platform. Give a subclass to ``channel.add_outlet``.

    Only ``post`` is needed. The methods may block. They raise ``RetryLater`` at a rate limit,
    ``ReplyRefused`` for what can never work, and ``PlatformUnavailable`` otherwise.
    """

    limit: int = 4000
    """The most characters in one message."""
    pause: float = 0
    """The seconds that a conversation needs between two calls."""
    markup: ClassVar[Literal["plain", "spans", "markdown"]] = "plain"
    """What a Markdown reply reaches it as: plain text, styled spans, or its unchecked source."""
    shows_transcript: ClassVar[bool] = False
    """For the web chat, whose pages read the transcript and a stream's stored chunks."""

    def __init__(self, channel: Any, conversation: str) -> None:
        self.channel, self.conversation = channel, conversation

    @abstractmethod
    def post(self, part: Part) -> Any:
        """Send a message, and return its id as JSON."""

    def edit(self, id_: Any, part: Part) -> None:
        """Replace all of a message. With this, streams are shown, and outcomes replace buttons."""
        raise NotImplementedError

    def delete(self, id_: Any) -> None:
        """Remove a message that a stream has posted, and that its end does not need."""
        if self.has("edit"):
            self.edit(id_, Part((Span("\u2026"),)))

    def find(self, mark: str, since: float) -> Any:
        """The id of the message with this mark, if a post at that Unix time got through."""
        return None

    def show_working(self, tool: str) -> bool:
        """Show for a few seconds that the bot, or this tool, is at work. False if it cannot."""
        return False

    def stop_working(self) -> None:  # noqa: B027
        """Take that sign away, where no message has followed it."""

    def preview(self, part: Part) -> None:
        """Show a stream's text in a form that goes away by itself."""
        raise NotImplementedError

    def download(self, file: File) -> Iterable[bytes]:
        """A file's bytes, in pieces, so that the reading can stop at a limit."""
        raise InvalidValue(f"{type(self).__name__} has no download method.")

    def fits(self, part: Part) -> bool:
        """Whether one message can hold it."""
        return len(part.text) <= self.limit

    def check_buttons(self, buttons: tuple[Button, ...]) -> None:  # noqa: B027
        """Raise ``InvalidValue`` for buttons that the platform would refuse."""

    def rate_limits(self, call: CallKind) -> Mapping[str, float]:
        """The seconds between such calls, by the name of each limit. All turns share a name."""
        return {self.conversation: self.pause}

    def has(self, method: str) -> bool:
        """Whether this method works here. By default, that is so if its class has written it."""
        return getattr(type(self), method) is not getattr(Outlet, method)


def calling_platform(outlet: Outlet) -> AbstractContextManager[None]:
    """An outage in this block is that of the outlet's platform, such as "slack"."""
    return calling(type(outlet).__name__.removesuffix("Outlet").lower())


MakeOutlet = Callable[[Any, str], Outlet]
"""From a channel and a conversation's key."""


class Outlets:
    """A channel's, by the start of the keys that each serves."""

    def __init__(self) -> None:
        self.by_prefix: dict[str, MakeOutlet] = {}
        self.capture: MakeOutlet | None = None
        """In a test, it takes the place of all others."""

    def find(self, conversation: str, given: MakeOutlet | None = None) -> MakeOutlet | None:
        """The one with the longest prefix, unless the caller has ``given`` its own."""
        if conversation.startswith(WEB) and hasattr(settings, "ROOT_URLCONF"):
            _ = get_resolver().urlconf_module  # It adds that outlet, and a worker may lack it.
        prefixes = [prefix for prefix in self.by_prefix if conversation.startswith(prefix)]
        return self.capture or given or self.by_prefix.get(max(prefixes, key=len, default=""))

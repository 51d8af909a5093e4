"""``Outlet``: what a platform does for a reply. A channel finds one by the conversation's key."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any, ClassVar, Literal, NamedTuple

from chat_state.exceptions import InvalidValue, PlatformUnavailable, ReplyRefused, RetryLater
from chat_state.runtime.events.message import File
from chat_state.runtime.retry import calling
from chat_state.stores.records import WEB, Turn

PLATFORM_ERRORS = (PlatformUnavailable, ReplyRefused, RetryLater)
MAX_LABEL = 75
CallKind = Literal["post", "edit", "preview"]


class Span(NamedTuple):
    """A stretch of text in one style."""

    text: str
    styles: tuple[str, ...] = ()
    """Any of "bold", "italic", "strike" and "code"."""
    link: str = ""
    block: str = ""
    """The kind of block that the span is in: "quote", "code", or empty for none."""
    language: str = ""


class Button(NamedTuple):
    """A button on a message. To press it, dispatch a ``Click`` with its token."""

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
        """Return a copy of this message with no styles."""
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
    """The form in which the outlet gets Markdown: plain text, styled spans, or unchecked source."""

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
        """Remove the indicator that ``show_working`` showed, if no message has followed it."""

    def preview(self, part: Part) -> None:
        """Show a stream's text in a form that goes away by itself."""
        raise NotImplementedError

    def download(self, file: File) -> Iterable[bytes]:
        """Return a file's bytes in pieces, so that the reader can stop at a size limit."""
        raise InvalidValue(f"{type(self).__name__} has no download method.")

    def fits(self, part: Part) -> bool:
        """Whether this part fits into one message on the platform."""
        return len(part.text) <= self.limit

    def check_buttons(self, buttons: tuple[Button, ...]) -> None:  # noqa: B027
        """Raise ``InvalidValue`` for buttons that the platform would refuse."""

    def rate_limits(self, call: CallKind) -> Mapping[str, float]:
        """Return the seconds needed between two calls of this kind, by the name of each limit.

        All turns that give the same name share that limit.
        """
        return {self.conversation: self.pause}

    def has(self, method: str) -> bool:
        """Whether the outlet supports this method. By default: whether its class overrides it."""
        return getattr(type(self), method) is not getattr(Outlet, method)


class TranscriptOutlet(Outlet):
    """An outlet whose readers get its replies from the transcript, and its streams from chunks."""

    @abstractmethod
    def draft_changed(self, turn: Turn, name: str, live: Any) -> None:
        """Called as each piece of the reply ``name`` comes, before it is stored. Must not block.

        ``live`` is the ``replies.content.LiveReply``, which this layer may not import.
        """


def calling_platform(outlet: Outlet) -> AbstractContextManager[None]:
    """Attribute an outage in this block to the outlet's platform, such as "slack"."""
    return calling(type(outlet).__name__.removesuffix("Outlet").lower())


MakeOutlet = Callable[[Any, str], Outlet]
"""Builds an outlet from a channel and a conversation's key."""


class Outlets:
    """A channel's outlets, by the prefix of the conversation keys that each serves."""

    import_urls: ClassVar[Callable[[], object] | None] = None
    """Imports the URLconf, in which web chats get their outlet. The app sets it when ready."""

    def __init__(self) -> None:
        self.by_prefix: dict[str, MakeOutlet] = {}
        self.capture: MakeOutlet | None = None
        """The outlet that ``capture_replies`` sets in a test. It overrides all others."""

    def find(self, conversation: str, given: MakeOutlet | None = None) -> MakeOutlet | None:
        """Return the outlet factory with the longest matching prefix, unless one is ``given``."""
        if Outlets.import_urls and conversation.startswith(WEB):
            Outlets.import_urls()
        prefixes = [prefix for prefix in self.by_prefix if conversation.startswith(prefix)]
        return self.capture or given or self.by_prefix.get(max(prefixes, key=len, default=""))

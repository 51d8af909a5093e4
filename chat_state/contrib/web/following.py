"""Follows one answer for a protocol that can only append."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import count, zip_longest
from typing import NamedTuple

from chat_state.contrib.web.encoder import Encoder, Event
from chat_state.contrib.web.view import UNDER_WAY, Approval, Newer, Shown, State, View
from chat_state.runtime.outlet import Button
from chat_state.runtime.replies.content import Thought, ToolUse

Find = Callable[[View], str | None]
"""Gives the id of the answer. That can change, as when a message is merged into a burst."""
FAILED = "The message could not be answered."
RECONNECT = "The answer goes on. Connect again to read it."


class Text(NamedTuple):
    id: str
    reply: str
    text: str
    is_reasoning: bool = False


class Call(NamedTuple):
    id: str
    reply: str
    tool: ToolUse
    approval: Approval | None

    @property
    def input(self) -> object:
        """Both protocols need some, also for a call whose arguments are not shown."""
        return {} if self.tool.input is None else self.tool.input


class Buttons(NamedTuple):
    """Those that the protocols have no approval for."""

    id: str
    reply: str
    buttons: tuple[Button, ...]


Piece = Text | Call | Buttons


def pieces_of(replies: Iterable[Shown]) -> list[Piece]:
    return [piece for reply in replies for piece in _pieces(reply)]


def _pieces(reply: Shown) -> Iterator[Piece]:
    (text, _, tools, buttons, reasoning), approval, start = reply.draft, reply.approval, 0
    if {button.choice for button in buttons} != {"approve", "deny"}:
        approval = None
    if approval and not approval.calls:
        tools = (*tools, _as_call(approval, len(text)))
        approval = approval._replace(calls=(approval.id,))
    numbers = count()
    for part in (*_in_order(tools, reasoning), None):
        end = part.at if part else len(text)
        if text[start:end]:
            yield Text(f"{reply.id}-{start}", reply.id, text[start:end])
        if isinstance(part, Thought):
            yield Text(f"{reply.id}-reasoning-{next(numbers)}", reply.id, part.text, True)
        elif part:
            asks = approval if approval and part.id in approval.calls else None
            yield Call(part.id, reply.id, part, asks)
        start = max(start, end)
    if buttons and not approval:
        yield Buttons(f"{reply.id}-buttons", reply.id, buttons)


def _in_order(
    tools: tuple[ToolUse, ...], reasoning: tuple[Thought, ...]
) -> Iterator[ToolUse | Thought]:
    """A thought that follows a call of an earlier reply comes first."""
    after: dict[str, list[Thought]] = {"": [], **{tool.id: [] for tool in tools}}
    for thought in reasoning:
        after.get(thought.after, after[""]).append(thought)
    yield from after[""]
    for tool in tools:
        yield tool
        yield from after[tool.id]


def _as_call(approval: Approval, at: int) -> ToolUse:
    """Both protocols ask only about calls, so a handler's own approval is shown as one."""
    call = ToolUse(approval.id, approval.name, {}, at, "waiting")
    if approval.choice == "approve":
        return call._replace(state="done", output="approved")
    return call if approval.state == "open" else call._replace(state="denied")


class Following(Encoder):
    """After a crash or a retry, the answer may no longer start with what was sent."""

    def __init__(self, find: Find, sent: Iterable[Piece] = ()) -> None:
        """``sent`` is what the client has of it already."""
        self._find, self.sent, self._has_begun = find, list(sent), False

    @abstractmethod
    def begin(self, view: View, answer: str | None) -> Iterable[Event]:
        """The answer's id is final now. It has none if its message was stopped while it waited."""

    @abstractmethod
    def change(self, old: Piece | None, new: Piece) -> Iterable[Event]:
        """A piece is new, its text has grown, or its call has moved on."""

    @abstractmethod
    def take_back(self, view: View, answer: str | None) -> Iterable[Event]:
        """Have the client forget all of the answer, or end the stream."""

    @abstractmethod
    def end(self, view: View, state: State, pieces: list[Piece]) -> Iterable[Event]:
        """The answer has ended, was stopped, or has failed."""

    def events(self, view: View, newer: Newer) -> Iterator[Event]:
        answer = self._find(view)
        state = view.state(answer) if answer else "ended"
        pieces = pieces_of(newer.get(r.id, r) for r in view.replies(answer)) if answer else []
        if not self._has_begun:
            if state == "waiting" and not pieces:
                return
            self._has_begun = True
            yield from self.begin(view, answer)
        if not _goes_on(self.sent, pieces):
            if state in UNDER_WAY and _goes_on(pieces, self.sent):
                return  # A rerun is catching up.
            if state == "failed":
                pieces = self.sent
            else:
                self.sent = []
                yield from self.take_back(view, answer)
        if not self.is_done:
            yield from self._changes(pieces)
        if not self.is_done and state not in UNDER_WAY:
            self.is_done = True
            yield from self.end(view, state, pieces)

    def _changes(self, pieces: list[Piece]) -> Iterator[Event]:
        for at, (old, new) in enumerate(zip_longest(list(self.sent), pieces)):
            has_ended = isinstance(old, Call) and old.tool.state in ("done", "denied")
            if old != new and not has_ended:
                self.sent[at : at + 1] = [new]
                yield from self.change(old, new)


def _goes_on(old: list[Piece], new: list[Piece]) -> bool:
    """Whether ``new`` has all of ``old``, with more only at its end."""
    if [piece.id for piece in old] != [piece.id for piece in new[: len(old)]]:
        return False
    texts = [(a, b) for a, b in zip(old, new, strict=False) if isinstance(a, Text)]
    return all(
        isinstance(b, Text) and (b.text.startswith(a.text) if a is old[-1] else a == b)
        for a, b in texts
    )

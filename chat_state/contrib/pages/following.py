"""Follows one answer for a protocol that can only append."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from chat_state.contrib.pages.encoder import Encoder, Event
from chat_state.contrib.pages.view import (
    UNDER_WAY,
    ApprovalView,
    BotMessage,
    NewerDrafts,
    State,
    View,
)
from chat_state.runtime.outlet import Button
from chat_state.runtime.parts import Card, Placed, Reasoning, Source, ToolCall, in_order, key_of
from chat_state.stores.ids import digest

FindAnswer = Callable[[View], str | None]
"""Finds the id of an answer in a view. The id can change, as when a message joins a burst."""
FAILED = "The message could not be answered."
STOPPED = "The call was stopped, and may or may not have taken effect."
_NOT_APPROVED = "The call was not approved."
RECONNECT = "The answer goes on. Connect again to read it."


class Text(NamedTuple):
    """A stretch of a reply's words, or of its reasoning."""

    id: str
    reply: str
    text: str
    is_reasoning: bool = False


class CallPiece(NamedTuple):
    """A tool's call in a reply, with the approval that it waits for, if any."""

    id: str
    reply: str
    tool: ToolCall
    approval: ApprovalView | None

    @property
    def input(self) -> object:
        """The call's arguments, or {} if they are not shown, since both protocols need some."""
        return {} if self.tool.arguments is None else self.tool.arguments

    @property
    def is_running(self) -> bool:
        """Whether the call has no outcome yet, and waits for nothing from the client."""
        return self.tool.state == "running"

    @property
    def is_for_client(self) -> bool:
        """Whether the client is to run the call now."""
        return self.tool.is_in_browser and self.tool.state == "waiting"

    @property
    def is_for_user(self) -> bool:
        """Whether a person is, or was, asked to approve the call."""
        return bool(self.approval) and not self.tool.is_in_browser


class Extra(NamedTuple):
    """A card or a source."""

    id: str
    reply: str
    part: Card | Source


class Buttons(NamedTuple):
    """A reply's buttons, when the protocols cannot show them as an approval."""

    id: str
    reply: str
    buttons: tuple[Button, ...]


AnswerPiece = Text | CallPiece | Extra | Buttons


def pieces_of(replies: Iterable[BotMessage]) -> list[AnswerPiece]:
    """Split replies into their texts, calls, cards and buttons, in the order shown."""
    return [piece for reply in replies for piece in _pieces(reply)]


def _pieces(reply: BotMessage) -> Iterator[AnswerPiece]:
    draft, approval = reply.draft, reply.approval
    text, parts, buttons = draft.signed_text, draft.parts, draft.buttons
    if approval and approval.is_for_staff:
        parts, buttons = tuple(map(_without_question, parts)), ()
    if {button.choice for button in buttons} != {"approve", "deny"}:
        approval = None
    if approval and not approval.calls:
        call = _as_call(approval)
        parts = (*parts, Placed(key_of(call), len(text), call))
        approval = approval._replace(calls=(approval.id,))
    for each in in_order(text, parts):
        if not isinstance(each, Placed):
            yield Text(f"{reply.id}-{each[0]}", reply.id, each[1])
        elif isinstance(part := each.part, Reasoning):
            yield Text(f"{reply.id}-reasoning-{each.key}", reply.id, part.text, True)
        elif isinstance(part, ToolCall):
            asks = approval if approval and part.id in approval.calls else None
            yield CallPiece(part.id, reply.id, part, asks)
        else:
            yield Extra(digest(reply.id, each.key), reply.id, part)
    if buttons and not approval:
        yield Buttons(f"{reply.id}-buttons", reply.id, buttons)


def _without_question(placed: Placed) -> Placed:
    """Show a call that staff decide as running while it waits, and as failed if denied.

    A client would show buttons for a call that waits, and expects them before a denial.
    """
    if not (isinstance(call := placed.part, ToolCall) and call.state in ("waiting", "denied")):
        return placed
    if call.state == "denied":
        return placed._replace(part=replace(call, state="failed", error=_NOT_APPROVED))
    return placed._replace(part=replace(call, state="running"))


def _as_call(approval: ApprovalView) -> ToolCall:
    """Return a handler's own approval as a tool call, since both protocols ask only about calls."""
    call = ToolCall(approval.id, approval.name, {}, state="waiting")
    if approval.choice == "approve":
        return replace(call, result="approved")
    return call if approval.state == "open" else replace(call, state="denied")


class AppendOnlyEncoder(Encoder):
    """An encoder that follows one answer, and sends only what each view adds to it.

    After a crash or a retry, the answer may not start with what was sent: see ``take_back``.
    """

    def __init__(self, find: FindAnswer, sent: Iterable[AnswerPiece] = ()) -> None:
        """``sent`` has the pieces of the answer that the client has already."""
        self._find, self.sent, self._has_begun = find, list(sent), False

    @abstractmethod
    def begin(self, view: View, answer: str | None) -> Iterable[Event]:
        """Return the events that start the answer, whose id is final by then.

        ``answer`` is None if its message was stopped while it waited.
        """

    @abstractmethod
    def change(self, old: AnswerPiece | None, new: AnswerPiece) -> Iterable[Event]:
        """Return the events for a new piece, more text, a call's next state or a replaced card."""

    @abstractmethod
    def take_back(self, view: View, answer: str | None) -> Iterable[Event]:
        """Have the client forget all of the answer, or end the stream."""

    @abstractmethod
    def end(self, view: View, state: State, pieces: list[AnswerPiece]) -> Iterable[Event]:
        """Return the last events, for an answer that has ended, was stopped, or has failed."""

    def events(self, view: View, newer: NewerDrafts) -> Iterator[Event]:
        answer = self._find(view)
        state = view.state(answer) if answer else "ended"
        pieces = pieces_of(newer.get(r.id, r) for r in view.replies(answer)) if answer else []
        if not self._has_begun:
            if state == "waiting" and not pieces:
                return
            self._has_begun = True
            yield from self.begin(view, answer)
        if not _is_prefix(self.sent, pieces):
            has_failed = any(p.state == "failed" for p in view.progress(answer or "").values())
            if state in UNDER_WAY and (has_failed or _is_prefix(pieces, self.sent)):
                return  # ``on_failure`` is running, or a rerun is catching up.
            if state == "failed":
                pieces = _after_failure(self.sent, pieces)
            else:
                self.sent = []
                yield from self.take_back(view, answer)
        if not self.is_done:
            yield from self._changes(pieces)
        if not self.is_done and state not in UNDER_WAY:
            self.is_done = True
            yield from self.end(view, state, pieces)

    def _changes(self, pieces: list[AnswerPiece]) -> Iterator[Event]:
        for at, (old, new) in enumerate(zip_longest(list(self.sent), pieces)):
            has_ended = isinstance(old, CallPiece) and old.tool.state not in ("running", "waiting")
            if old != new and not has_ended:
                self.sent[at : at + 1] = [new]
                yield from self.change(old, new)


def _after_failure(sent: list[AnswerPiece], stored: list[AnswerPiece]) -> list[AnswerPiece]:
    """Return what was sent, with its calls as they have ended, and then what is still to send.

    That is each other call, and the replies that have not begun.
    """
    calls = {piece.id: piece for piece in stored if isinstance(piece, CallPiece)}
    ids, begun = {piece.id for piece in sent}, {piece.reply for piece in sent}
    unsent = (p for p in stored if p.id not in ids and (p.id in calls or p.reply not in begun))
    return [*(calls.get(p.id, p) for p in sent), *unsent]


def _is_prefix(old: list[AnswerPiece], new: list[AnswerPiece]) -> bool:
    """Whether ``new`` has all of ``old``, with more only at its end."""
    if [piece.id for piece in old] != [piece.id for piece in new[: len(old)]]:
        return False
    texts = [(a, b) for a, b in zip(old, new, strict=False) if isinstance(a, Text)]
    return all(
        isinstance(b, Text) and (b.text.startswith(a.text) if a is old[-1] else a == b)
        for a, b in texts
    )

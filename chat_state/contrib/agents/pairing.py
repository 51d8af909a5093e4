"""Makes messages of the pieces of a history, so that each call is followed by a result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from chat_state import File
from chat_state.contrib.agents.dialect import Dialect, RequestedCall, Result, as_text, clip

SHORT_RESULT = 1000


@dataclass
class HistoryItem:
    """One item of a history: words, the framework's messages, or a tool's result.

    ``size`` is its full length in characters, and ``room`` is how many it may have.
    """

    run: str = ""
    role: str = ""
    text: str = ""
    speaker: tuple[str, str] | None = None
    id: str = ""
    """Names a user's text, files or quote in every turn. An edit gives a text a new id."""
    message_ref: str = ""
    """Set for a text that the present turn answers, so that ``OwnMessages`` finds its place."""
    is_rewritten: bool = False
    """Whether a run has put the text in the place of the user's. It then gets no name again."""
    is_named: bool = False
    """Whether several people have spoken by now. ``with_names`` sets it for all later pieces."""
    before_calls: str = ""
    """In a stopped reply: the start of its text, which its turn's calls may have too."""
    messages: list[Any] = field(default_factory=list)
    calls: list[RequestedCall] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    """The files of an earlier message, which become the piece's ``messages`` if there is room."""
    turn: str | None = None
    at: float = 0
    """When the piece's entry was written."""
    is_plain: bool = False
    """Whether it is of a short history, which has only text."""
    is_given_up: bool = False
    result: Result | None = None
    call: str = ""
    """The call that ``result`` answers, as text."""
    room: int = 0
    size: int = 0

    @property
    def cut_off(self) -> int:
        """How many of the piece's characters do not fit into its ``room``."""
        return self.size - self.room

    def shown_text(self, *, follows_calls: bool) -> str:
        """Return the piece's text, clipped to its ``room``, and with its speaker's name if due."""
        text = self.text
        if follows_calls and self.before_calls:
            text = text.removeprefix(self.before_calls).lstrip()
        text = clip(text, self.room) if self.room < self.size else text
        is_name_due = text and self.is_named and not self.is_rewritten
        return f"{self.speaker[1]}: {text}" if self.speaker and is_name_due else text

    def shown(self) -> Result | None:
        """Return the piece's result, if any, clipped to its ``room``."""
        if self.result and self.room < self.size:
            return Result(self.result.id, clip(as_text(self.result.value), self.room))
        return self.result


def with_names(pieces: list[HistoryItem]) -> Iterator[HistoryItem]:
    """Mark the pieces from a second speaker on as named, and put a remark before that one.

    Earlier messages get no name, so that they stay as a provider has cached them.
    """
    first, is_group = next((piece.speaker for piece in pieces if piece.speaker), None), False
    for piece in pieces:
        is_group |= piece.is_named
        if first and piece.speaker and piece.speaker[0] != first[0] and not is_group:
            yield HistoryItem("", "user", f"[The user above is {first[1]}. Others now speak too.]")
            is_group = True
        piece.is_named = is_group
        yield piece


def messages_of(
    pieces: list[HistoryItem], dialect: Dialect, standing: Callable[[str], str]
) -> Iterator[Any]:
    """Yield the framework's messages. ``standing(run)`` says why a run's calls have no result.

    A result follows its call, wherever its entry is. If the call is not sent, both become text.
    """

    def told(call: str, result: Result) -> Any:
        return dialect.message("user", f"[You called {call}. Its result: {as_text(result.value)}]")

    results, unpaired = _pair(pieces)
    turns_with_calls = {piece.turn for piece in pieces if piece.calls and piece.messages}
    for piece in pieces:
        if text := piece.shown_text(follows_calls=piece.turn in turns_with_calls):
            message = dialect.message(piece.role, text)
            yield dialect.with_id(message, piece.id) if piece.id else message
        if id(piece) in unpaired and (result := piece.shown()):
            yield told(piece.call or "a tool", result)
        answered = [
            (each, results.get((id(piece), each.id)) or Result(each.id, standing(piece.run)))
            for each in piece.calls
            if (id(piece), each.id) in results or not each.may_stay_open
        ]
        yield from piece.messages
        if answered and piece.messages:
            yield from dialect.result_messages(answered)
        else:
            yield from (told(reading(each), result) for each, result in answered)


def reading(asked: RequestedCall) -> str:
    """Return a call as text, clipped if it is long."""
    return clip(str(asked.call), SHORT_RESULT)


def _pair(pieces: list[HistoryItem]) -> tuple[dict[tuple[int, str], Result], set[int]]:
    """Pair results with calls: each belongs to the last call before it with its run and its id.

    Return the results by ``(id(calling piece), call id)``, and the ``id()`` of each unpaired piece.
    """
    callers: dict[tuple[str, str], HistoryItem] = {}
    results, unpaired = {}, set()
    for piece in pieces:
        callers |= {(piece.run, each.id): piece for each in piece.calls}
        if (result := piece.shown()) and (caller := callers.get((piece.run, result.id))):
            results[id(caller), result.id] = result
        elif result:
            unpaired.add(id(piece))
    return results, unpaired

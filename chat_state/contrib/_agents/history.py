"""Chooses what a model is told of a conversation, within the bounds of a window."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from chat_state import Thread, TranscriptEntry
from chat_state.contrib._agents import files, notes
from chat_state.contrib._agents.approvals import UNKNOWN, standing_of
from chat_state.contrib._agents.dialect import Dialect, Result, as_text
from chat_state.contrib._agents.notes import Note, note_of, parts_of
from chat_state.contrib._agents.pairing import SHORT_RESULT, Piece, messages_of, reading
from chat_state.runtime.events.message import files_in
from chat_state.runtime.transcripts import public

CLEAR = "clear"
"""In the place of an entry's messages, it hides all before it."""
_SHORT_COUNT, _SHORT_SIZE = 10, 20_000
_OPERATOR = "[A person on your side wrote this, not you] {}"


class Window(NamedTuple):
    entries: int
    """Of those that people read. Tool calls and the turn's own messages come on top."""
    size: int
    is_plain: bool = False

    def short(self, count: int = 0, size: int = 0) -> "Window":
        """Plain text, and only a little more than so much."""
        return Window(
            min(self.entries, count + _SHORT_COUNT), min(self.size, size + _SHORT_SIZE), True
        )


class History:
    """For one read. It blocks."""

    def __init__(
        self,
        thread: Thread,
        dialect: Dialect,
        window: Window,
        skip: Callable[[TranscriptEntry, Note], bool],
        reader: files.Reader | None = None,
        first_turn: str = "",
    ) -> None:
        """``reader`` has read the turn's own files. ``first_turn`` began the run."""
        self._reader, self._first_turn = reader or files.Reader(thread, dialect), first_turn
        self._thread, self._dialect, self._window, self._skip = thread, dialect, window, skip
        self._standing: dict[str, Note] = {}
        """By run: its newest note that says where its calls without a result stand."""
        self.own_messages = 0
        """How many of the turn's own it has."""

    def read(self) -> list[Any]:
        """The framework's messages. Words get their full length back before results do."""
        pieces = self._thread.effects.log.read(self._newest_first)
        spare = self._window.size - sum(piece.room for piece in pieces)
        for piece in sorted(pieces, key=lambda piece: piece.result is not None):
            if piece.size - piece.room <= spare:
                spare, piece.room = spare - (piece.size - piece.room), piece.size
        self._add_files(pieces, spare)
        pieces.reverse()
        return self._dialect.joined([*messages_of(pieces, self._dialect, self._standing_of)])

    def _add_files(self, pieces: list[Piece], spare: int) -> None:
        """After an approval, the run's own files have the room that they had before it."""
        for is_earlier, room in ((False, self._window.size), (True, spare)):
            self._reader.room = room
            for piece in pieces:
                if piece.files and (piece.turn != self._first_turn) == is_earlier:
                    parts = self._reader.parts(piece.files, is_earlier=is_earlier)
                    piece.messages = [self._dialect.said("user", parts)]

    def _newest_first(self) -> list[Piece]:
        """As many as fit when all are shortened."""
        window, pieces, count, size = self._window, list[Piece](), 0, 0
        self.own_messages = 0
        for entry, note in self._entries():
            is_own, mark = entry.turn_id == self._thread.turn_id, note.get("mark")
            count += not is_own and entry.role != notes.ROLE
            if not is_own and (count > window.entries or not window.entries):
                break
            if self._old_messages(entry) == CLEAR or (window.is_plain and mark == notes.LEFT_OUT):
                break
            found = self._pieces(entry, note, window)
            for piece in found if is_own and entry.role == "user" else ():
                piece.size, piece.room = 0, 0  # It is never shortened.
                self.own_messages += 1
            if (size := size + sum(piece.room for piece in found)) > window.size:
                break
            pieces += reversed(found)
            if mark == notes.COMPACTED and not window.is_plain and self._is_native(note):
                break
            if mark == notes.SHORT and not window.is_plain:
                window = window.short(count, size)
        return pieces

    def _entries(self) -> Iterator[tuple[TranscriptEntry, Note]]:
        """Without the words of the turns that were refused, and not answered later."""
        is_left_out: dict[str | None, bool] = {self._thread.turn_id: False}
        stored = self._thread.effects.entries.newest_first(
            self._window.entries + 10, across_conversations=False, everyone=True
        )
        for record in stored:
            entry = public(record)
            mark = (note := note_of(entry)).get("mark")
            if mark == notes.LEFT_OUT or (note and entry.role != notes.ROLE):
                is_left_out.setdefault(entry.turn_id, mark == notes.LEFT_OUT)
            is_words = entry.role == "user" or mark == notes.PROMPT
            if not (self._skip(entry, note) or (is_words and is_left_out.get(entry.turn_id))):
                if "asked" in note or "unanswered" in note:
                    self._standing.setdefault(note["run"], note)
                yield entry, note

    def _pieces(self, entry: TranscriptEntry, note: Note, window: Window) -> list[Piece]:
        old, run, pieces = self._old_messages(entry), note.get("run", ""), list[Piece]()
        parts = parts_of(note) if old is None else self._split(old)
        is_readable = old is not None or self._is_native(note)
        for is_result, group in groupby(parts, lambda part: isinstance(part, Result)):
            if is_result:
                pieces += (_result(run, each, note.get("call", "")) for each in group)
            elif is_readable:
                pieces.append(self._block(run, [*group], window.is_plain))
        if (window.is_plain or not is_readable) and "asked" not in note:
            pieces += _words(entry, note, window.size // 4)
        is_earlier = entry.role == "user" and entry.turn_id != self._thread.turn_id
        if is_earlier and (sent := files_in(entry.data)):
            size = len(names := files.names(sent))
            named = Piece("", "user", names, room=size, size=size)
            pieces.append(
                named
                if window.is_plain
                else Piece(files=sent, turn=entry.turn_id, room=size, size=size)
            )
        return pieces

    def _block(self, run: str, messages: list[Any], is_plain: bool) -> Piece:
        calls = [each for message in messages for each in self._dialect.calls_in(message)]
        size = sum(len(reading(each)) for each in calls) if is_plain else len(as_text(messages))
        return Piece(run, messages=[] if is_plain else messages, calls=calls, room=size, size=size)

    def _old_messages(self, entry: TranscriptEntry) -> Any:
        """Those that the entry holds in the framework's own form, as a ``Session`` stores them."""
        return entry.data.get(self._dialect.name) if isinstance(entry.data, dict) else None

    def _split(self, messages: Any) -> list[Any]:
        return self._dialect.parts(messages) if isinstance(messages, list) else [messages]

    def _is_native(self, note: Note) -> bool:
        return note.get("framework") == self._dialect.name

    def _standing_of(self, run: str) -> str:
        note = self._standing.get(run, {"unanswered": UNKNOWN})
        if "unanswered" not in note:
            note["unanswered"] = standing_of(
                self._thread, note["asked"], is_for_browser=note.get("tools") == []
            )
        return str(note["unanswered"])


def _result(run: str, result: Result, call: str) -> Piece:
    size = len(as_text(result.value))
    return Piece(run, result=result, call=call, room=min(size, SHORT_RESULT), size=size)


def _words(entry: TranscriptEntry, note: Note, least_room: int) -> list[Piece]:
    role, text, speaker = entry.role, entry.text, None
    if note.get("mark") == notes.PROMPT:
        role, text = "user", note["text"]
    elif role == "user":
        speaker = entry.user_id, entry.actor or entry.user_id
    elif text and (role == "operator" or not (entry.turn_id or entry.user_id)):
        role, text = "assistant", _OPERATOR.format(text)
    if not text or role not in ("user", "assistant"):
        return []
    return [Piece("", role, text, speaker, room=min(len(text), least_room), size=len(text))]

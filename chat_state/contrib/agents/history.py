"""Chooses what a model is told of a conversation, within the bounds of a window."""

from collections.abc import Callable, Iterator
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from chat_state import Thread, TranscriptEntry
from chat_state.contrib.agents import files, notes
from chat_state.contrib.agents.approvals import UNKNOWN, pending_call_status, started_call_status
from chat_state.contrib.agents.coverage import (
    COMPACTED,
    COVERS,
    FOLLOWS_SUMMARY,
    Coverage,
    NotedEntry,
)
from chat_state.contrib.agents.dialect import Dialect
from chat_state.contrib.agents.entry_reader import EntryReader
from chat_state.contrib.agents.message_ids import MessageIds
from chat_state.contrib.agents.notes import Note, note_of
from chat_state.contrib.agents.overlap import answered_elsewhere
from chat_state.contrib.agents.own_messages import OwnMessages
from chat_state.contrib.agents.pairing import HistoryItem, messages_of, with_names
from chat_state.process.waiting import run_on_loop
from chat_state.runtime.effects.entries import AGENT_NOTE, IS_REPLACED
from chat_state.runtime.transcripts import public

CLEAR = "clear"
"""A marker stored instead of an entry's messages. It hides all earlier entries from the model."""
_SHORT_COUNT, _SHORT_SIZE = 10, 20_000
_LEAST_GROWTH = 12
_GIVEN_UP = "[That request was cancelled. Nothing more is to be done about it, unless asked anew.]"
_ASKED_AGAIN = (
    "[Those calls were for an earlier version of the next message, which the user has edited or "
    "sent again. Those that have run are not undone, so do not repeat them.]"
)
_ELSEWHERE = "[That message is being handled in a separate answer. Nothing is to be done about it.]"


class Window(NamedTuple):
    """How much of a conversation a model is told."""

    entries: int
    """The least number of entries, counting those that people read.

    Tool calls and the turn's own messages come on top.
    """
    size: int
    """The most characters that the history may have."""
    is_plain: bool = False

    def short(self, count: int = 0, size: int = 0) -> "Window":
        """Return a plain-text window, a little larger than ``count`` entries and ``size``.

        It is never larger than this window.
        """
        return Window(
            min(self.entries, count + _SHORT_COUNT), min(self.size, size + _SHORT_SIZE), True
        )

    @property
    def most_entries(self) -> int:
        """The number of entries that a history may grow to before it is cut.

        Between cuts the history's start stays the same, so providers' caches keep it.
        """
        may_grow = self.entries and not self.is_plain
        return self.entries + (max(self.entries, _LEAST_GROWTH) if may_grow else 0)


class History:
    """Reads a conversation's transcript as the messages to send to a model, within a window."""

    def __init__(
        self,
        thread: Thread,
        dialect: Dialect,
        window: Window,
        skip: Callable[[TranscriptEntry, Note], bool],
        reader: files.FileReader | None = None,
        first_turn: str = "",
        coverage: Coverage | None = None,
        own: OwnMessages | None = None,
    ) -> None:
        """Prepare a read that leaves out the entries for which ``skip`` is true.

        ``first_turn`` is the turn that began the run, and ``own`` has this turn's messages.
        """
        self._reader, self._first_turn = reader or files.FileReader(thread, dialect), first_turn
        self._thread, self._dialect, self._window, self._skip = thread, dialect, window, skip
        self._standing: dict[str, tuple[Note, str]] = {}
        """By run: its newest note on its calls that have no result, and that note's turn."""
        self._statuses: dict[str, str] = {}
        self._answered: set[str | None] = set()
        self._replaced: set[str | None] = set()
        """The turns whose answers an edit or a Regenerate has replaced."""
        self._entry_reader = EntryReader(dialect, thread.turn_id)
        self._coverage = coverage or Coverage(thread, dialect)
        self._own = own or OwnMessages(thread, dialect)
        self.cuts: dict[str, float] = {}
        """The times at which the history starts ("start"), and its results are whole ("whole").

        The next read begins with the cuts of the newest entry that has ``data_for_next_read``.
        """

    async def read(self) -> list[Any]:
        """Return the history as the framework's messages, oldest first."""
        return await run_on_loop(self._read)

    def data_for_next_read(self) -> dict[str, Note]:
        """Return ``data`` for the answer's entry, so that the next read keeps the same cuts."""
        return {AGENT_NOTE: {"cuts": self.cuts}} if self.cuts else {}

    def _read(self) -> list[Any]:
        """Build the messages. Spare room goes first to words, then to results, then to files."""
        self._own.read_attachments(
            None if self._window.is_plain else self._reader, self._window.size
        )
        pieces = self._thread.effects.log.read(self._newest_first)
        spare = self._window.size - sum(piece.room for piece in pieces)
        spare = _restore([piece for piece in pieces if not piece.result], spare)
        spare = self._restore_results([piece for piece in pieces if piece.result], spare)
        self._add_files(pieces, spare)
        pieces = self._thread.effects.log.read(lambda: self._with_remarks(pieces))
        pieces = [*with_names([*self._own.added_to(pieces[::-1])])]
        self._coverage.ids = MessageIds.of(pieces, self._thread.turn_id, self._first_turn)
        return self._dialect.prepare_history(
            [*messages_of(pieces, self._dialect, self._standing_of)]
        )

    def _restore_results(self, results: list[HistoryItem], spare: int) -> int:
        """Give results their full length back, and return the room that is left.

        When they do not all fit, enough stay shortened to leave half of the room free.
        """
        since = self.cuts.get("whole", 0)
        whole = [each for each in results if each.at >= since and 0 < each.cut_off <= spare]
        if sum(each.cut_off for each in whole) > spare:
            sums = accumulate(each.cut_off for each in whole)
            last = next(at for at, used in enumerate(sums) if used >= spare / 2)
            whole = whole[: last + 1]
            self.cuts["whole"] = whole[-1].at
        return _restore(whole, spare)

    def _with_remarks(self, pieces: list[HistoryItem]) -> list[HistoryItem]:
        """Add a remark after each turn whose message the model must not act on."""
        open_ = [p for p in pieces if p.speaker and p.turn not in self._answered]
        remarks = dict.fromkeys(answered_elsewhere(self._thread, open_), _ELSEWHERE)
        remarks |= {piece.turn: _GIVEN_UP for piece in pieces if piece.is_given_up}
        for is_replaced, group in groupby(pieces, lambda piece: piece.turn in self._replaced):
            together = [*group]
            if is_replaced and any(piece.calls for piece in together):
                remarks[together[0].turn] = _ASKED_AGAIN
        remarked = []
        for piece in pieces:
            if remark := remarks.pop(piece.turn, None):
                remarked.append(HistoryItem(role="assistant", text=remark))
            remarked.append(piece)
        return remarked

    def _add_files(self, pieces: list[HistoryItem], spare: int) -> None:
        """Turn the pieces' files into messages.

        Earlier files share the ``spare`` room. After an approval, the run's own files have the room
        that they had before it.
        """
        for is_earlier, room in ((False, self._window.size), (True, spare)):
            self._reader.room = room
            for piece in pieces:
                if piece.files and (piece.turn != self._first_turn) == is_earlier:
                    parts = self._reader.parts(piece.files, is_earlier=is_earlier)
                    message = self._dialect.message("user", parts)
                    piece.messages = [self._dialect.with_id(message, piece.id)]

    def _newest_first(self) -> list[HistoryItem]:
        """Return the history's pieces, newest first.

        They go back to where the last history started, if that fits when all are shortened. If not,
        they are cut to what is enough: the window's ``entries``, or half of its ``size``.
        """
        window, pieces, count, size = self._window, list[HistoryItem](), 0, 0
        self.cuts, enough, reader = {}, None, self._entry_reader
        for record, entry, note in self._coverage.with_usable_summaries(self._entries()):
            is_own, mark = entry.turn_id == self._thread.turn_id, note.get("mark")
            count += not (is_own or entry.role == notes.ROLE or FOLLOWS_SUMMARY in note)
            if enough is None and (count > window.entries or size >= window.size / 2):
                enough = len(pieces)
            if enough is not None and record.created_at < self.cuts.get("start", 0):
                break
            if reader.session_messages(entry) == CLEAR or (
                window.is_plain and mark == notes.LEFT_OUT
            ):
                break
            if not is_own and (count > window.most_entries or not window.entries):
                return self._cut(pieces, enough, window)
            found = reader.read(entry, note, is_plain=window.is_plain, least_room=window.size // 4)
            for piece in reversed(found):
                piece.turn, piece.at = entry.turn_id, record.created_at
                piece.is_plain = window.is_plain
                piece.is_given_up = record.is_given_up and not is_own
                if is_own and entry.role == "user":
                    piece.size, piece.room = 0, 0  # It is never shortened.
                    piece.message_ref = record.message_ref
                if (size := size + piece.room) > window.size:
                    return self._cut(pieces, enough, window)
                pieces.append(piece)
            if mark == COMPACTED and not window.is_plain and reader.is_native(note):
                break
            if mark == notes.SHORT and not window.is_plain:
                window, enough = window.short(count, size), None
        return pieces

    def _cut(
        self, pieces: list[HistoryItem], enough: int | None, window: Window
    ) -> list[HistoryItem]:
        pieces = pieces if window.is_plain else pieces[:enough]
        if pieces and window.entries:
            self.cuts["start"] = pieces[-1].at
        return pieces

    def _entries(self) -> Iterator[NotedEntry]:
        """Yield the entries and their notes, newest first.

        The user's words are left out for each turn that was refused, and not answered later. So is
        that turn's summary of them.
        """
        is_left_out: dict[str | None, bool] = {self._thread.turn_id: False}
        self._answered, self._entry_reader.new_texts = {self._thread.turn_id, self._first_turn}, {}
        stored = self._thread.effects.entries.newest_first(
            self._window.most_entries + 10, across_conversations=False, everyone=True
        )
        for record in stored:
            entry = public(record)
            mark = (note := note_of(entry)).get("mark")
            self.cuts = self.cuts or {**note.get("cuts", {})}
            if entry.role not in ("user", notes.ROLE):
                self._answered.add(entry.turn_id)
            if note.get(IS_REPLACED):
                self._replaced.add(entry.turn_id)
            if mark == notes.LEFT_OUT or (note and entry.role != notes.ROLE):
                is_left_out.setdefault(entry.turn_id, mark == notes.LEFT_OUT)
            for id_, text in note.get(notes.REWRITTEN, {}).items():
                self._entry_reader.new_texts.setdefault(id_, text)
            if COVERS in note and is_left_out.get(entry.turn_id):
                note = self._coverage.without_summary(note)
            is_words = entry.role == "user" or mark == notes.PROMPT
            if not (self._skip(entry, note) or (is_words and is_left_out.get(entry.turn_id))):
                if "asked" in note or "unanswered" in note:
                    self._standing.setdefault(note["run"], (note, record.turn_id))
                yield record, entry, note

    def _standing_of(self, run: str) -> str:
        self._coverage.waiting_runs.add(run)
        if run not in self._statuses:
            self._statuses[run] = (
                self._status(*self._standing[run]) if run in self._standing else UNKNOWN
            )
        return self._statuses[run]

    def _status(self, note: Note, turn_id: str) -> str:
        if "unanswered" not in note:
            is_for_browser = note.get("tools") == []
            return pending_call_status(self._thread, note["asked"], is_for_browser=is_for_browser)
        if note["unanswered"] == UNKNOWN and turn_id != self._thread.effects.log.turn_id:
            return started_call_status(self._thread, turn_id)
        return str(note["unanswered"])


def _restore(pieces: list[HistoryItem], spare: int) -> int:
    """Give each piece its full length back if that fits. Return the room that is left."""
    for piece in pieces:
        if piece.cut_off <= spare:
            spare, piece.room = spare - piece.cut_off, piece.size
    return spare

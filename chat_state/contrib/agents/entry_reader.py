"""Turns one transcript entry into the pieces of a history."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

from chat_state import TranscriptEntry
from chat_state.contrib.agents import files, notes
from chat_state.contrib.agents.coverage import BEFORE, COMPACTED, IS_GROUP
from chat_state.contrib.agents.dialect import Dialect, Result, as_text
from chat_state.contrib.agents.message_ids import files_id
from chat_state.contrib.agents.notes import Note, parts_of
from chat_state.contrib.agents.pairing import SHORT_RESULT, HistoryItem, reading
from chat_state.runtime.effects.entries import IS_STOPPED, reply_view_in
from chat_state.runtime.events.message import MESSAGE, files_in
from chat_state.runtime.replies.content import Draft
from chat_state.stores.ids import digest

_OPERATOR = "[A person on your side wrote this, not you] {}"


class EntryReader:
    """Reads entries for the turn with this id."""

    def __init__(self, dialect: Dialect, turn_id: str | None) -> None:
        self._dialect, self._turn_id = dialect, turn_id
        self.new_texts: dict[str, str] = {}
        """By the id of a user's message: the newest text that a run has put in its place."""

    def read(
        self, entry: TranscriptEntry, note: Note, *, is_plain: bool, least_room: int
    ) -> list[HistoryItem]:
        """Return an entry's pieces in their order. Its words get at least ``least_room``."""
        own_form, run = self.session_messages(entry), note.get("run", "")
        pieces: list[HistoryItem] = []
        parts = parts_of(note) if own_form is None else self._split(own_form)
        is_readable = own_form is not None or self.is_native(note)
        for is_result, group in groupby(parts, lambda part: isinstance(part, Result)):
            if is_result:
                pieces += (_result(run, each, note.get("call", "")) for each in group)
            elif is_readable and note.get("mark") == COMPACTED:
                pieces += self._compacted(entry, note, [*group], is_plain)
            elif is_readable:
                pieces.append(self._block(run, [*group], is_plain))
        if note.get("mark") == COMPACTED and note.get(IS_GROUP) and not is_plain:
            pieces.append(HistoryItem(is_named=True))
        if (is_plain or not is_readable) and "asked" not in note:
            pieces += _words(entry, note, least_room, self.new_texts)
        is_earlier = entry.role == "user" and entry.turn_id != self._turn_id
        if is_earlier and (sent := files_in(entry.data)):
            size = len(names := files.names(sent))
            piece = HistoryItem("", "user", names) if is_plain else HistoryItem(files=sent)
            speaker = pieces[0].speaker if pieces else None
            id_ = "" if is_plain else files_id(entry.data[MESSAGE]["id"])
            pieces.insert(0, replace(piece, room=size, size=size, speaker=speaker, id=id_))
        return pieces

    def _compacted(
        self, entry: TranscriptEntry, note: Note, messages: list[Any], is_plain: bool
    ) -> Iterator[HistoryItem]:
        """Yield a compacted history in blocks, since a window may cut it.

        If it ends with its turn, it names that turn's speaker, so that the next can be told apart.
        """
        speaker = None if BEFORE in note or is_plain else _speaker(entry)
        for block in _from_each_prompt(messages, self._dialect):
            yield replace(self._block(note["run"], block, is_plain), speaker=speaker)

    def _block(self, run: str, messages: list[Any], is_plain: bool) -> HistoryItem:
        calls = [each for message in messages for each in self._dialect.calls_in(message)]
        size = sum(len(reading(each)) for each in calls) if is_plain else len(as_text(messages))
        return HistoryItem(
            run, messages=[] if is_plain else messages, calls=calls, room=size, size=size
        )

    def session_messages(self, entry: TranscriptEntry) -> Any:
        """Return an entry's messages in the framework's own form, as a ``Session`` stores them."""
        return entry.data.get(self._dialect.name) if isinstance(entry.data, dict) else None

    def _split(self, messages: Any) -> list[Any]:
        return self._dialect.parts(messages) if isinstance(messages, list) else [messages]

    def is_native(self, note: Note) -> bool:
        return note.get("framework") == self._dialect.name


def _from_each_prompt(messages: list[Any], dialect: Dialect) -> Iterator[list[Any]]:
    starts = [at for at, each in enumerate(messages) if not at or dialect.is_prompt(each)]
    return (messages[start:end] for start, end in pairwise([*starts, len(messages)]))


def _result(run: str, result: Result, call: str) -> HistoryItem:
    size = len(as_text(result.value))
    return HistoryItem(run, result=result, call=call, room=min(size, SHORT_RESULT), size=size)


def _before_calls(entry: TranscriptEntry) -> str:
    shown = reply_view_in(entry.data)
    is_stopped = IS_STOPPED in shown
    return Draft.read(shown | {"text": entry.text}).text_until_last_call if is_stopped else ""


def _speaker(entry: TranscriptEntry) -> tuple[str, str] | None:
    return (entry.user_id, entry.actor or entry.user_id) if entry.user_id or entry.actor else None


def _words(
    entry: TranscriptEntry, note: Note, least_room: int, new_texts: Mapping[str, str]
) -> list[HistoryItem]:
    role, text, speaker, id_ = entry.role, entry.text, None, ""
    if note.get("mark") == notes.PROMPT:
        role, text = "user", note["text"]
    elif role == "user":
        speaker, id_ = _speaker(entry), digest(entry.id, text)
        text = new_texts.get(id_, text)
    elif text and (role == "operator" or not (entry.turn_id or entry.user_id)):
        role, text = "assistant", _OPERATOR.format(text)
    if not text.strip() or role not in ("user", "assistant"):
        return []
    piece = HistoryItem("", role, text, speaker, id_, is_rewritten=id_ in new_texts)
    piece.room, piece.size = min(len(text), least_room), len(text)
    piece.before_calls = _before_calls(entry)
    return [piece]

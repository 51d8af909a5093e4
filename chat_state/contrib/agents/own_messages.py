"""Puts the messages that a turn answers into its history, with their quotes and files."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from chat_state import Message, Thread
from chat_state.contrib.agents import files, quotes
from chat_state.contrib.agents.dialect import Dialect
from chat_state.contrib.agents.message_ids import files_id, quote_id
from chat_state.contrib.agents.pairing import HistoryItem
from chat_state.runtime.effects.entries import message_ref


class OwnMessages:
    """A turn's messages: several after a burst, and none if its event is no message."""

    def __init__(self, thread: Thread, dialect: Dialect, event: object = None) -> None:
        self._dialect, self._turn_id = dialect, thread.turn_id
        sent = [*event.earlier, event] if isinstance(event, Message) else []
        ref_of = partial(message_ref, thread.effects.context.conversation)
        self._messages = {ref_of(each.platform, each.id): each for each in sent}
        """By the ``message_ref`` of each one's entry."""
        self._with_words = [ref for ref, each in self._messages.items() if each.text.strip()]
        self.have_words = bool(self._with_words)
        self._attachments: dict[str, list[HistoryItem]] = {}

    def read_attachments(self, reader: files.FileReader | None, size: int) -> None:
        """Read the quotes and files. With no ``reader``, files are only named. It blocks.

        No entry stores what is read, so it goes when its message does.
        """
        read = partial(reader.parts, is_earlier=False) if reader else files.names
        if reader:
            reader.room = size
        sent = {ref: read(each.files) for ref, each in self._messages.items()}
        quoted = quotes.contents([*self._messages.values()], self._dialect, reader, size // 4)
        for (ref, message), quote in zip(self._messages.items(), quoted, strict=True):
            contents = {quote_id(message.id): quote, files_id(message.id): sent[ref]}
            self._attachments[ref] = [self._piece(*each) for each in contents.items() if each[1]]

    def _piece(self, id_: str, content: object) -> HistoryItem:
        message = self._dialect.with_id(self._dialect.message("user", content), id_)
        return HistoryItem(id=id_, messages=[message], turn=self._turn_id)

    def added_to(self, pieces: list[HistoryItem]) -> Iterator[HistoryItem]:
        """Yield a history's pieces, oldest first, with all of these messages that they lack.

        A message that has no piece goes before the next one that has, or else at the end.
        """
        last = self._with_words[-1:]  # Guards and routers look for the words in the last message.
        left = [ref for ref in self._messages if ref not in last] + last
        for piece in pieces:
            if (its_ref := self._ref_of(piece)) in left:
                while (ref := left.pop(0)) != its_ref:
                    yield from self._without_entry(ref, piece.speaker)
                own = self._attachments[ref]
                yield from (replace(each, speaker=piece.speaker, at=piece.at) for each in own)
            yield piece
        for ref in left:
            yield from self._without_entry(ref, None)

    def _ref_of(self, piece: HistoryItem) -> str:
        """A handler may have appended a message's words itself, as after transcribing them."""
        if piece.message_ref or piece.turn != self._turn_id or piece.role != "user":
            return piece.message_ref
        return next((ref for ref, each in self._messages.items() if each.text == piece.text), "")

    def _without_entry(self, ref: str, speaker: tuple[str, str] | None) -> Iterator[HistoryItem]:
        """Yield a message whose words are not in the history.

        It may have none, its turn may have no user, or a cap may have removed its entry.
        """
        yield from (replace(each, speaker=speaker) for each in self._attachments[ref])
        if ref in self._with_words:
            text = self._messages[ref].text
            yield HistoryItem(role="user", text=text, id=ref, turn=self._turn_id)

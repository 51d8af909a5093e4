"""Puts the messages that a turn answers into its history, with their quotes and files."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from chat_state import Message
from chat_state.contrib.agents import files, quotes
from chat_state.contrib.agents.dialect import Dialect
from chat_state.contrib.agents.message_ids import files_id, quote_id
from chat_state.contrib.agents.pairing import HistoryItem


class OwnMessages:
    """A turn's messages: several after a burst, and none if its event is no message."""

    def __init__(self, dialect: Dialect, event: object = None) -> None:
        self._dialect = dialect
        self._messages = [*event.earlier, event] if isinstance(event, Message) else []
        self.texts = [each.text for each in self._messages if each.text.strip()]
        self.replaced = {id_ for each in self._messages for id_ in each.replaces}
        """The ids of the turns that the messages replace, as in an edit or a Regenerate."""
        self._attachments = defaultdict[int, list[HistoryItem]](list)
        """The quotes and files, by the index in ``texts`` of the text that they precede."""

    def read_attachments(self, reader: files.FileReader | None, size: int) -> None:
        """Read the quotes and files. With no ``reader``, files are only named. It blocks.

        No entry stores what is read, so it goes when its message does.
        """
        read = partial(reader.parts, is_earlier=False) if reader else files.names
        if reader:
            reader.room = size
        sent = [read(each.files) for each in self._messages]
        quoted = quotes.contents(self._messages, self._dialect, reader, size // 4)
        index, last = 0, len(self.texts) - 1
        for message, quote, own_files in zip(self._messages, quoted, sent, strict=True):
            for id_, content in ((quote_id(message.id), quote), (files_id(message.id), own_files)):
                if content:
                    told = self._dialect.with_id(self._dialect.message("user", content), id_)
                    # The user's words stay last, where guards and routers look for them.
                    self._attachments[min(index, last)].append(HistoryItem(id=id_, messages=[told]))
            index += bool(message.text.strip())

    def added_to(self, pieces: list[HistoryItem], turn_id: str | None) -> Iterator[HistoryItem]:
        """Yield a history's pieces, oldest first, with all of these messages that they lack."""
        stored = [piece for piece in pieces if piece.turn == turn_id and piece.id]
        # A turn of no user has no entries, and a cap may have removed them before a rerun.
        texts = self.texts[: max(0, len(self.texts) - len(stored))]
        missing = [HistoryItem(role="user", text=text, turn=turn_id) for text in texts]
        before = {id(piece): self._attachments[at] for at, piece in enumerate(stored + missing)}
        for piece in pieces + missing:
            for each in before.get(id(piece), ()):
                yield replace(each, speaker=piece.speaker, turn=turn_id, at=piece.at)
            yield piece
        if not self.texts:
            yield from (replace(each, turn=turn_id) for each in self._attachments[-1])
